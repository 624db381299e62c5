# Routes to vLLM pods that you already run, and leaves them alone. For exact routing, start them with
#   --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq",
#     "endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}'
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-routed
spec:
  model: Qwen/Qwen3-8B
  existing:
    selector:
      app: my-vllm
