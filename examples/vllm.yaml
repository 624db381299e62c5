# Needs four GPUs.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-8B
  engine: vllm
  replicas: 4
