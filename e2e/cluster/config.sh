# shellcheck shell=bash
# Certificates and configuration files of the local cluster. Sourced by cluster.sh.

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365)

write_cert() { # NAME SUBJECT [SUBJECT_ALT_NAMES]
  openssl req -x509 "${new_key[@]}" -subj "$2" \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -keyout "$PKI/$1.key" -out "$PKI/$1.crt" \
    -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
    -addext extendedKeyUsage=serverAuth,clientAuth ${3:+-addext "subjectAltName=$3"} 2>/dev/null
}

write_kubeconfig() { # NAME SUBJECT [SUBJECT_ALT_NAMES]
  write_cert "$@"
  cat >"$RUN/$1.kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: $1, namespace: default}}]
clusters:
- name: local
  cluster:
    server: https://127.0.0.1:6443
    certificate-authority-data: $(base64 -w0 "$PKI/ca.crt")
users:
- name: $1
  user:
    client-certificate-data: $(base64 -w0 "$PKI/$1.crt")
    client-key-data: $(base64 -w0 "$PKI/$1.key")
END
}

write_pki() {
  local service=kubernetes.default.svc
  mkdir -p "$PKI"
  # Python 3.13 rejects a CA without keyUsage.
  openssl req -x509 "${new_key[@]}" -subj /CN=local-ca \
    -addext keyUsage=critical,keyCertSign,cRLSign \
    -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>/dev/null
  openssl genrsa -out "$PKI/sa.key" 2048 2>/dev/null
  write_cert apiserver /CN=kube-apiserver \
    "IP:127.0.0.1,IP:$NODE_IP,IP:$API_IP,DNS:localhost,DNS:$service,DNS:$service.cluster.local"
  write_kubeconfig admin /O=system:masters/CN=admin
  write_kubeconfig controller-manager /CN=system:kube-controller-manager
  write_kubeconfig scheduler /CN=system:kube-scheduler
  write_kubeconfig proxy /CN=system:kube-proxy
  write_kubeconfig kubelet "/O=system:nodes/CN=system:node:$NODE" "IP:$NODE_IP,DNS:$NODE"
}

write_runtime_config() {
  mkdir -p "$RUN/cni"
  cat >"$RUN/cni/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "$POD_CIDR"}]]}}]}
END
  cat >"$RUN/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  restrict_oom_score_adj = true  # Lowering it needs CAP_SYS_RESOURCE.
  disable_apparmor = true
  disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$TOOLS/lib/cni"
  conf_dir = "$RUN/cni"
END
}

write_kubelet_config() {
  cat >"$RUN/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: $PKI/kubelet.crt
tlsPrivateKeyFile: $PKI/kubelet.key
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true  # Refuse to start rather than write a machine-wide sysctl.
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
syncFrequency: 10s  # How soon a changed Secret reaches a pod.
END
}

write_network_config() {
  cat >"$RUN/kube-proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$RUN/proxy.kubeconfig"}
mode: iptables
clusterCIDR: $POD_CIDR
oomScoreAdj: 0
# Zeros leave the machine-wide conntrack table alone.
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END
  cat >"$RUN/Corefile" <<END
cluster.local:53 {
  bind $NODE_IP
  errors
  kubernetes {
    kubeconfig $RUN/admin.kubeconfig local
  }
}
.:53 {
  bind $NODE_IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
END
}
