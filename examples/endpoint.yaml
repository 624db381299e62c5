# Two versions of a model behind one URL, http://llm:8000. A tenth of the new conversations that
# ask for `chat` go to the second. The engines are simulated, so this needs no GPU.
apiVersion: kvroute.dev/v1alpha1
kind: ModelEndpoint
metadata:
  name: llm
spec:
  routes:
  - name: chat
    backends: [{model: small-v1, weight: 90}, {model: small-v2, weight: 10}]
---
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: small-v1
spec:
  endpoint: llm
  model: example/small-v1
  engine: mocker
  replicas: 2
---
apiVersion: kvroute.dev/v1alpha1
kind: RoutedModel
metadata:
  name: small-v2
spec:
  endpoint: llm
  model: example/small-v2
  engine: mocker
