"""A RoutedModel with mocker workers, and its pods."""

from harness.kube import condition
from harness.waiting import wait_for

ADMIN_PORT = 9000
# About 16 tokens a second: long streams then cost the machine little.
SLOW = ["--speedup", "0.1"]


def names(resources):
    return {resource["metadata"]["name"] for resource in resources}


def is_ready(resource):
    return condition(resource, "Ready").get("status") == "True"


def is_rolled_out(deployment):
    status, replicas = deployment.get("status", {}), deployment["spec"]["replicas"]
    counts = ("replicas", "updatedReplicas", "availableReplicas")
    current = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return current and all(status.get(count, 0) == replicas for count in counts)


class Model:
    kind = "RoutedModel"

    def __init__(self, kube, namespace, name, spec, client=None):
        """`client` is needed only to wait for pods."""
        self.kube, self.client, self.namespace, self.name = kube, client, namespace, name
        self.spec = {"model": "example/small", "engine": "mocker", **spec}
        self.url = f"http://{spec.get('endpoint', name)}.{namespace}.svc:8000"
        self.selector = f"kvroute.dev/model={name}"
        self.apply({"spec": self.spec})

    def apply(self, fields):
        metadata = {"name": self.name, "namespace": self.namespace}
        typed = {"apiVersion": "kvroute.dev/v1alpha1", "kind": self.kind}
        self.kube.apply(typed | {"metadata": metadata, **fields})

    def get(self):
        return self.kube.get(self.kind, self.name, self.namespace)

    def change(self, **spec):
        self.kube.patch(self.kind, self.name, self.namespace, {"spec": spec})

    def kubectl(self, *arguments):
        return self.kube.kubectl("-n", self.namespace, *arguments)

    def scale(self, replicas):
        self.kubectl("scale", f"rmodel/{self.name}", f"--replicas={replicas}")

    def restart(self, *parts):
        self.kubectl("rollout", "restart", *(f"deployment/{self.name}-{part}" for part in parts))

    def deployment(self, part):
        return self.kube.get("Deployment", f"{self.name}-{part}", self.namespace)

    def pods(self, component):
        """Leaves out those that are stopping."""
        endpoint = self.spec.get("endpoint") if component == "router" else None
        owner = f"kvroute.dev/endpoint={endpoint}" if endpoint else self.selector
        selector = f"{owner},app.kubernetes.io/component={component}"
        pods = self.kube.list("Pod", self.namespace, selector)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def serving_pods(self):
        """The workers' pods, without the followers of those that span nodes."""
        rank = "kvroute.dev/node-rank"
        return [p for p in self.pods("worker") if p["metadata"]["labels"].get(rank, "0") == "0"]

    def router_urls(self):
        return [f"http://{pod['status']['podIP']}:8000" for pod in self.pods("router")]

    def ask_routers(self, path, body=None):
        """Every router's answer on its admin port."""
        if "endpoint" in self.spec:
            path += f"?pool={self.namespace}_{self.name}"
        return [self.kube.http(pod, ADMIN_PORT, path, body) for pod in self.pods("router")]

    def wait_for_condition(self, kind, status, naming=""):
        def reached():
            resource = self.get()
            found = condition(resource, kind)
            assert found.get("observedGeneration") == resource["metadata"]["generation"], found
            assert found["status"] == status, found
            assert naming in f"{found['reason']}: {found['message']}", found
            return found

        return wait_for(reached, f"{self.name} to have {kind}={status} {naming}")

    def wait_until_settled(self):
        """Ready and rolled out, with every router in step with every worker, and reachable."""
        self.wait_for_condition("RolledOut", "True")
        self.wait_for_condition("Ready", "True")
        wait_for(self._settled, f"{self.name} to settle")
        return self

    def _settled(self):
        for deployment in self.kube.list("Deployment", self.namespace, self.selector):
            assert is_rolled_out(deployment), (names([deployment]), deployment.get("status"))
        workers = names(self.serving_pods())
        for answer in self.ask_routers("/workers"):
            serving = [entry for entry in answer["workers"] if entry["state"] == "ready"]
            assert {entry["worker"] for entry in serving if entry["synced"]} == workers, answer
        # kube-proxy learns of the routers a moment after the operator does.
        (reply,) = self.client.send({"url": f"{self.url}/v1/models"})
        assert not reply["error"], reply
        return True

    def wait_until_replaced(self, component, old_names):
        def replaced():
            return old_names.isdisjoint(names(self.pods(component)))

        wait_for(replaced, f"new {component} pods in place of {old_names}")

    def wait_until_indexed(self, messages, worker):
        """Until every router knows that `worker` holds most of this chat."""

        def indexed():
            body = {"model": self.spec["model"], "messages": messages}
            for route in self.ask_routers("/route", body):
                held = {entry["worker"]: entry["cached_tokens"] for entry in route["candidates"]}
                assert held.get(worker, 0) > 0.9 * route["prompt_tokens"], route
            return True

        wait_for(indexed, f"the routers to learn what {worker} holds")
