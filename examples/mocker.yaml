# Simulated engines: no GPU and no download.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: demo
spec:
  model: demo
  engine: mocker
  replicas: 3
