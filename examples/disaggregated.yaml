# Needs eight GPUs: two prefill and six decode.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-split
spec:
  model: Qwen/Qwen3-8B
  engine: vllm
  replicas: 6
  prefill:
    replicas: 2
