# Served by the Gateway `public` in the namespace `gateways`, under its own host name.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-gateway
spec:
  model: Qwen/Qwen3-8B
  replicas: 2
  gateway:
    parentRefs: [{name: public, namespace: gateways}]
    hostnames: [qwen.example.com]
