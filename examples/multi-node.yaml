# Needs two nodes with eight GPUs each.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: deepseek
spec:
  model: deepseek-ai/DeepSeek-V3
  worker:
    nodes: 2
    gpus: 8
    hostCache: 400Gi
    startupSeconds: 7200
