# Needs two GPUs.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-trtllm
spec:
  model: Qwen/Qwen3-8B
  engine: trtllm
  replicas: 2
  worker:
    engineConfig:
      kv_cache_config:
        free_gpu_memory_fraction: 0.85
