# Needs four GPUs: two workers, each split over two.
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: qwen-sglang
spec:
  model: Qwen/Qwen3-32B
  engine: sglang
  replicas: 2
  worker:
    gpus: 2
    # The default page of one token makes many more events.
    args: [--page-size=16]
