# Needs two GPUs, and a ReadOnlyMany claim with the model's files in qwen3-8b/.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-offline
spec:
  model: Qwen/Qwen3-8B
  engine: vllm
  replicas: 2
  modelVolume:
    claimName: models
    path: qwen3-8b
  imagePullSecrets:
    - name: registry
  worker:
    image: registry.example.com/vllm/vllm-openai:v0.35.0
