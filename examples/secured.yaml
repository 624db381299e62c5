# Needs a GPU, and:
#   kubectl create secret generic client-keys --from-file=api-key=keys.txt
#   kubectl create secret tls qwen-tls --cert=tls.crt --key=tls.key
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-public
spec:
  model: Qwen/Qwen3-8B
  engine: vllm
  router:
    apiKeySecretRef:
      name: client-keys
    tlsSecretRef:
      name: qwen-tls
    service:
      type: LoadBalancer
      port: 443
