# The one image: operator, routers, sidecars and mockers. The default is what `make image` builds.
image:
  repository: localhost/kvroute
  # Empty means the chart's appVersion.
  tag: dev
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. Each must exist in the operator's namespace and in every model's.
imagePullSecrets: []

nats:
  # Any image with nats-server 2.9 or later on its PATH.
  image: nats:2.12.8-alpine

# Watch this one namespace, with a Role there and no cluster-wide rights. Empty watches all.
watchNamespace: ""

# Namespaces, such as Prometheus's, whose pods may reach the models' admin and metrics ports.
# The operator's and the model's own always may.
adminNamespaces: []

# Leave every pod's user id to the cluster, as OpenShift demands. Engines then run without root.
arbitraryUser: false

# The service mesh that the models' pods are in: none, sidecar (Istio's or Linkerd's) or ambient.
mesh: none

monitoring:
  # These two need the Prometheus Operator's CRDs. Add Prometheus's namespace to adminNamespaces.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's dashboard sidecar looks for.
  grafanaDashboard: false
  # For all three, such as {release: kube-prometheus-stack}.
  labels: {}

# One operator acts at a time; others stand by.
replicas: 1
logLevel: info
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi
# A NetworkPolicy that lets nothing reach the operator, and lets it out under a default deny.
networkPolicy: false
podAnnotations: {}
podSecurityContext: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
