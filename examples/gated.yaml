# Needs two GPUs, and: kubectl create secret generic hf-token --from-literal=token=hf_...
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  engine: vllm
  replicas: 2
  hfTokenSecretRef:
    name: hf-token
