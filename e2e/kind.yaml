kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    kubeadmConfigPatches:
      # The same two departures from the defaults as on the local cluster.
      - |
        kind: ClusterConfiguration
        apiServer:
          extraArgs:
            enable-admission-plugins: NodeRestriction,OwnerReferencesPermissionEnforcement
      - |
        kind: KubeletConfiguration
        syncFrequency: 10s
