"""A test's own namespace."""

import uuid

from harness import chart
from harness.model import Model
from harness.waiting import wait_for


class Namespace:
    def __init__(self, kube, client):
        self.kube, self.client = kube, client
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        chart.make_restricted_namespace(kube, self.name)

    def deploy(self, name, **spec):
        return Model(self.kube, self.name, name, spec, self.client)

    def apply(self, kind, name, api_version="v1", **fields):
        metadata = {"name": name, "namespace": self.name}
        self.kube.apply({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Waits for the pods to go: the next test needs their processors."""
        self.kube.delete("Namespace", self.name)
        self.kube.kubectl(
            "delete", "rmodel,mendpoint,deployment,replicaset", "--all", "-n", self.name
        )
        self.kube.kubectl("delete", "pod", "--all", "--now", "--wait=false", "-n", self.name)
        wait_for(lambda: not self.kube.list("Pod", self.name), f"the pods in {self.name} to go")
