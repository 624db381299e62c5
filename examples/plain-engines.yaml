# A stand-in for vLLM pods that you run yourself, to practise putting kvroute in front of them.
# The engines are simulated, so this needs no GPU. Change the image if yours has another name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: my-vllm}
  template:
    metadata:
      labels: {app: my-vllm}
    spec:
      containers:
      - name: engine
        image: localhost/kvroute:dev
        args: [mocker, --model=demo, --host=0.0.0.0]
        readinessProbe:
          httpGet: {path: /health, port: 8000}
          periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: my-vllm
spec:
  selector: {app: my-vllm}
  ports:
  - port: 8000
