"""A ModelEndpoint and its pods."""

import json

from harness.model import Model


class Endpoint(Model):
    kind = "ModelEndpoint"

    def __init__(self, kube, namespace, name, spec=None, client=None):
        self.kube, self.client, self.namespace, self.name = kube, client, namespace, name
        self.url = f"http://{name}.{namespace}.svc:8000"
        self.selector = f"kvroute.dev/endpoint={name}"
        self.spec = spec or {}
        self.apply({"spec": spec} if spec else {})

    def models_file(self):
        config_map = self.kube.get("ConfigMap", f"{self.name}-models", self.namespace)
        assert config_map, "no ConfigMap yet"
        return json.loads(config_map["data"]["models.json"])

    def route(self, name, **weights):
        backends = [{"model": model, "weight": weight} for model, weight in weights.items()]
        self.change(routes=[{"name": name, "backends": backends}])
