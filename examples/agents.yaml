# Simulated engines for coding agents, with caches that a few agents can fill. It needs no GPU.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: coder
spec:
  model: coder
  engine: mocker
  replicas: 2
  worker:
    args: [--cache-tokens=65536]
