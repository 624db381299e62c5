"""`kvroute operator` as a local process, with only the rights that the chart gives it."""

import json
import time
import urllib.error
import urllib.request
import uuid

from harness.kube import condition
from harness.relay import Relay
from harness.waiting import holds, wait_for
from support.processes import Processes, free_port

CHILD_KINDS = ("Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy")


class Operator:
    def __init__(self, release, arguments, relayed):
        self.port = free_port()
        self.relay = Relay() if relayed else None
        cluster = {"server": self.relay.url} if relayed else release.cluster
        kubeconfig = release.processes.folder / f"kubeconfig-{self.port}"
        context = {"cluster": "test", "user": "operator"}
        kubeconfig.write_text(
            json.dumps(
                {
                    "current-context": "test",
                    "contexts": [{"name": "test", "context": context}],
                    "clusters": [{"name": "test", "cluster": cluster}],
                    "users": [{"name": "operator", "user": {"token": release.token}}],
                }
            )
        )
        self.process = release.processes.kvroute(
            "operator",
            *release.arguments,
            *("--host=127.0.0.1", f"--port={self.port}", *arguments),
            env={"KUBECONFIG": str(kubeconfig)},
        )

    @property
    def leads(self):
        return "leading as" in self.process.log

    @property
    def has_exited(self):
        return self.process.popen.poll() is not None

    def health(self):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/healthz") as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def wait_until_leading(self):
        wait_for(lambda: self.leads or self.has_exited, "the operator to lead")
        assert self.leads, self.process.log
        return self

    def wait_until_quiet(self, model):
        """Until the controllers and the scheduler have no more news about the model."""

        def settled():
            for deployment in model.kube.list("Deployment", model.namespace):
                status = deployment["status"]
                assert status.get("observedGeneration") == deployment["metadata"]["generation"]
                assert status.get("replicas", 0) >= deployment["spec"]["replicas"], status
                assert status.get("updatedReplicas"), status
            pods = model.kube.list("Pod", model.namespace)
            assert all(condition(pod, "PodScheduled") for pod in pods)
            return time.monotonic() - self.relay.writes[-1].time > 3

        wait_for(settled, "writes to end")

    def assert_writes_nothing(self, namespace, seconds):
        def silent():
            writes = [write for write in self.relay.writes if f"/{namespace}/" in write.path]
            assert not writes, writes
            return True

        holds(silent, "the operator writes nothing", seconds)

    def stop(self):
        self.process.popen.terminate()
        assert self.process.popen.wait(60) == 0, self.process.log


class Release:
    """The chart, installed where no pod runs. `start` runs its pod's arguments on this machine."""

    def __init__(self, kube, folder, watch_namespace=""):
        self.kube, self.processes, self.operators = kube, Processes(folder), []
        self.namespace = f"kvroute-{uuid.uuid4().hex[:8]}"
        place = ["--namespace", self.namespace]
        watch = f"--set=watchNamespace={watch_namespace}"
        kube.helm("install", "kvroute", "charts/kvroute", *place, "--create-namespace", watch)
        self.token = kube.kubectl("create", "token", "kvroute-operator", *place).stdout.strip()
        pod = kube.get("Deployment", "kvroute-operator", self.namespace)["spec"]["template"]
        self.arguments = pod["spec"]["containers"][0]["args"]
        current = kube.kubectl("config", "view", "--raw", "--minify", "--output=json").stdout
        self.cluster = json.loads(current)["clusters"][0]["cluster"]

    def start(self, *arguments, relayed=True):
        self.operators.append(Operator(self, arguments, relayed))
        return self.operators[-1]

    def uninstall(self):
        self.processes.close()
        self.kube.helm("uninstall", "kvroute", "--namespace", self.namespace, "--ignore-not-found")

    def close(self):
        self.uninstall()
        self.kube.delete("Namespace", self.namespace)
        for operator in self.operators:
            if operator.relay:
                operator.relay.close()
            assert "cannot reconcile" not in operator.process.log, operator.process.log


def children(kube, namespace):
    """By kind and name."""
    return {
        (kind, child["metadata"]["name"]): child
        for kind in CHILD_KINDS
        for child in kube.list(kind, namespace, "kvroute.dev/model")
    }


def wait_until_applied(model):
    """Until the operator has put the model's latest spec in place."""

    def applied():
        resource = model.get()
        status = resource.get("status", {})
        assert status.get("observedGeneration") == resource["metadata"]["generation"], status
        assert condition(resource, "Ready")["reason"] not in ("ApplyFailed", "NameTaken"), status
        return True

    wait_for(applied, f"the spec of {model.name} to be applied")
    return model
