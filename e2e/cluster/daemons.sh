# shellcheck shell=bash
# The local cluster's daemons, all children of its PID 1. Sourced by cluster.sh.

spawn() { # COMMAND...
  { "$@" >"$STATE/log/$1.log" 2>&1 || true; echo "$1 exited" >>"$RUN/exited"; } &
}

api_ready() {
  curl -fsS --noproxy '*' -m 2 --cacert "$PKI/ca.crt" --cert "$PKI/admin.crt" \
    --key "$PKI/admin.key" https://127.0.0.1:6443/readyz
}

start_control_plane() {
  spawn etcd --data-dir /run/etcd --logger zap --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # OwnerReferencesPermissionEnforcement is stricter than the default, as OpenShift is.
  spawn kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --service-cluster-ip-range "$SERVICE_CIDR" --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$PKI/sa.key" --service-account-signing-key-file "$PKI/sa.key" \
    --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
    --kubelet-certificate-authority "$PKI/ca.crt" --kubelet-preferred-address-types InternalIP
  until api_ready >/dev/null 2>&1; do sleep 0.2; done
  # The long grace period keeps a busy machine's node from being taken for dead.
  spawn kube-controller-manager --kubeconfig "$RUN/controller-manager.kubeconfig" --secure-port 0 \
    --leader-elect=false --use-service-account-credentials --root-ca-file "$PKI/ca.crt" \
    --service-account-private-key-file "$PKI/sa.key" --flex-volume-plugin-dir /var/lib/flexvolume \
    --kube-api-qps 100 --kube-api-burst 200 --node-monitor-grace-period 10m
  spawn kube-scheduler --kubeconfig "$RUN/scheduler.kubeconfig" --secure-port 0 --leader-elect=false
}

start_node() {
  spawn containerd --config "$RUN/containerd.toml"
  until ctr version >/dev/null 2>&1; do sleep 0.2; done
  spawn kubelet --config "$RUN/kubelet.yaml" --kubeconfig "$RUN/kubelet.kubeconfig" \
    --node-ip "$NODE_IP" --volume-plugin-dir /var/lib/flexvolume
  spawn kube-proxy --config "$RUN/kube-proxy.yaml"
  spawn coredns -conf "$RUN/Corefile"
}
