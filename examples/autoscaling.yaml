# Needs up to eight GPUs, and none after 15 idle minutes.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-elastic
spec:
  model: Qwen/Qwen3-8B
  engine: vllm
  autoscaling:
    minReplicas: 0
    maxReplicas: 8
    targetTtftMs: 2000
