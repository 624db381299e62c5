"""One cluster-wide operator. No pod runs, so the tests write what a kubelet would."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.chart import make_restricted_namespace
from harness.kube import condition
from harness.model import ADMIN_PORT, Model, names
from harness.operators import Release, children, wait_until_applied
from harness.waiting import wait_for

ROUTER_ADDRESS = "127.0.0.77"
SECRET = {"name": "secret"}
EVERY_OPTION = {
    "servedModelName": "small",
    "adapters": [{"name": "sql", "path": "/models/sql"}],
    "chatTemplate": "{{ messages }} ünïcode",
    "hfTokenSecretRef": SECRET,
    "modelVolume": {"claimName": "models"},
    "imagePullSecrets": [SECRET],
    "worker": {
        "env": [{"name": "EMPTY", "value": ""}],
        "apiKeySecretRef": SECRET,
        "resources": {"limits": {"cpu": "0.5", "memory": "1024Mi"}},
        "podTemplate": {
            "spec": {"hostNetwork": False, "hostAliases": [], "nodeSelector": {"zone": "a"}}
        },
    },
    "router": {"apiKeySecretRef": SECRET, "tlsSecretRef": SECRET, "service": {"type": "NodePort"}},
    "prefill": {"autoscaling": {"maxReplicas": 2}},
    "autoscaling": {"maxReplicas": 2},
}


@pytest.fixture(scope="module", autouse=True)
def operator(kube, tmp_path_factory):
    release = Release(kube, tmp_path_factory.mktemp("operator"))
    yield release.start("--resync-seconds=2").wait_until_leading()
    release.close()


@pytest.fixture
def router_status():
    """What a stand-in for the routers' admin port answers. Tests change it in place."""
    status = {"router": "r"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(status).encode())

    with ThreadingHTTPServer((ROUTER_ADDRESS, ADMIN_PORT), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield status
        server.shutdown()


def run_pods(model, component, count):
    """Marks them running and ready, and returns their names."""
    wait_for(lambda: len(model.pods(component)) == count, f"{count} {component} pods")
    status = {
        "phase": "Running",
        "podIP": ROUTER_ADDRESS,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    pods = sorted(names(model.pods(component)))
    for pod in pods:
        model.kube.patch("Pod", pod, model.namespace, {"status": status}, status=True)
    return pods


def hold_up(model, pod, reason, message=""):
    """Marks its container as waiting."""
    container = {"name": "main", "image": "any", "imageID": "", "ready": False, "restartCount": 0}
    container["state"] = {"waiting": {"reason": reason, "message": message}}
    status = {"containerStatuses": [container]}
    model.kube.patch("Pod", pod, model.namespace, {"status": status}, status=True)


def test_every_example_becomes_objects_that_the_server_accepts(kube, namespace):
    kube.kubectl("apply", "-n", namespace, "-f", "examples")

    def all_have_pods():
        # A model of existing engines makes no workers.
        models = [m for m in kube.list("RoutedModel", namespace) if "existing" not in m["spec"]]
        statuses = [model.get("status", {}) for model in models]
        assert all(status.get("replicas") for status in statuses), statuses
        return True

    wait_for(all_have_pods, "every example's workers to be created")
    table = kube.kubectl("get", "rmodel", "qwen", "-n", namespace).stdout
    assert table.split()[:7] == ["NAME", "MODEL", "READY", "REASON", "WORKERS", "HIT", "RATE"]


def test_every_option_gives_restricted_pods_and_then_no_writes(kube, namespace, operator):
    make_restricted_namespace(kube, namespace)
    model = Model(kube, namespace, "full", EVERY_OPTION)
    wait_for(lambda: len(kube.list("Pod", namespace)) == 5, "pods of all four Deployments")
    operator.wait_until_quiet(model)
    operator.relay.writes.clear()
    # Someone else's label is news, which makes the operator look at every child again.
    kube.patch("RoutedModel", model.name, namespace, {"metadata": {"labels": {"team": "a"}}})
    operator.assert_writes_nothing(namespace, seconds=5)

    model.change(prefill=None, networkPolicy=False, nats={"url": "nats://bus:4222"})
    wait_until_applied(model)
    # The prefill pool outlives the last decode worker, and here none is ever replaced.
    kept = {name for _, name in children(kube, namespace)}
    assert kept == {"full", "full-worker", "full-router", "full-prefill"}
    model.change(autoscaling=None, replicas=0)
    wait_for(lambda: model.deployment("prefill") is None, "the prefill pool to go")
    assert "NetworkPolicy" not in {kind for kind, _ in children(kube, namespace)}


def test_drift_is_repaired(kube, namespace):
    model = wait_until_applied(Model(kube, namespace, "drift", {}))

    def state():
        found = children(kube, namespace)
        return {key: (each["metadata"]["labels"], each["spec"]) for key, each in found.items()}

    before = state()
    model.kubectl("set", "image", "deployment/drift-worker", "engine=other:1")
    model.kubectl("scale", "deployment/drift-router", "--replicas=5")
    model.kubectl("label", "service/drift-worker", "kvroute.dev/model-")
    kube.patch("Service", "drift", namespace, {"spec": {"selector": {"extra": "label"}}})
    kube.patch("NetworkPolicy", "drift-nats", namespace, {"spec": {"ingress": None}})
    kube.delete("PodDisruptionBudget", "drift-worker", namespace)
    wait_for(lambda: state() == before, "every child to be as it was")


def test_an_object_that_it_does_not_own_is_left_alone(kube, namespace):
    kube.kubectl("create", "service", "clusterip", "taken", "--tcp=80", "-n", namespace)
    theirs = kube.get("Service", "taken", namespace)
    model = Model(kube, namespace, "taken", {})
    model.wait_for_condition("Ready", "False", "NameTaken: the Service taken")
    assert kube.get("Service", "taken", namespace) == theirs
    assert not children(kube, namespace)
    kube.delete("Service", "taken", namespace)
    wait_until_applied(model)


def test_long_and_dotted_names_work(kube, namespace):
    for name in ("a" * 252 + "1", "a" * 252 + "2", "3.1-llama"):
        wait_until_applied(Model(kube, namespace, name, {}))
    wait_for(lambda: len(kube.list("Pod", namespace)) == 3 * 4, "every model's pods")


def test_a_broken_model_names_its_fault_and_holds_up_no_other(kube, namespace):
    template = {"spec": {"containers": [{"name": "engine", "imagePullPolicy": "Sometimes"}]}}
    broken = Model(kube, namespace, "broken", {"worker": {"podTemplate": template}})
    wait_until_applied(Model(kube, namespace, "sound", {}))
    broken.wait_for_condition("Ready", "False", "imagePullPolicy")
    warnings = "get", "events", "--field-selector=involvedObject.name=broken,type=Warning"
    wait_for(lambda: "ApplyFailed" in broken.kubectl(*warnings).stdout, "an Event")
    broken.change(
        worker={"podTemplate": {"spec": {"containers": None, "nodeSelecter": {"a": "b"}}}}
    )
    broken.wait_for_condition("Ready", "False", "nodeSelecter")
    broken.change(worker={"podTemplate": None})
    wait_until_applied(broken)


def test_a_lost_password_is_replaced_in_every_pod(kube, namespace):
    model = wait_until_applied(Model(kube, namespace, "lost", {}))
    (secret,) = names(kube.list("Secret", namespace))
    old = {
        part: model.deployment(part)["spec"]["template"] for part in ("worker", "router", "nats")
    }
    kube.delete("Secret", secret, namespace)
    (pod,) = wait_for(lambda: names(model.pods("nats")), "the NATS pod")
    hold_up(model, pod, "CreateContainerConfigError", f'secret "{secret}" not found')
    wait_for(
        lambda: all(model.deployment(part)["spec"]["template"] != old[part] for part in old),
        "every Deployment to roll",
    )
    assert kube.get("Secret", secret, namespace)


@pytest.mark.full
def test_a_secret_that_does_not_mount_is_named(kube, namespace):
    # No scheduler has this name, so none reports the pod as unschedulable.
    router = {"apiKeySecretRef": SECRET, "podTemplate": {"spec": {"schedulerName": "none"}}}
    model = Model(kube, namespace, "keys", {"router": {"replicas": 1, **router}})
    run_pods(model, "worker", 1)
    run_pods(model, "nats", 1)
    (pod,) = wait_for(lambda: model.pods("router"), "the router")
    hold_up(model, pod["metadata"]["name"], "ContainerCreating")
    subject = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    kube.apply(
        {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": "mount", "namespace": namespace},
            "involvedObject": subject | {"kind": "Pod"},
            "reason": "FailedMount",
            "message": 'MountVolume.SetUp failed for volume "api-keys" : secret "secret" not found',
        }
    )
    model.wait_for_condition("Ready", "False", "MissingSecret: a router pod")


def test_the_routers_reports_drive_status_and_scaling(kube, namespace, router_status):
    model = Model(kube, namespace, "auto", {"replicas": 3, "router": {"replicas": 1}})
    workers = run_pods(model, "worker", 3)
    router_status["actual_hit_rate"] = 0.75
    router_status["workers"] = [
        {"worker": name, "url": "", "unique_hit_tokens": hits}
        for name, hits in zip(workers, (500, 9000, 0), strict=True)
    ]
    run_pods(model, "router", 1)
    run_pods(model, "nats", 1)
    model.wait_for_condition("Ready", "True", "Serving")
    assert model.get()["status"]["hitRate"] == "75%"
    router_status["cache_routing"] = {"ok": False, "reason": "NoEvents", "message": "none arrive"}
    model.wait_for_condition("CacheRouting", "False", "NoEvents: none arrive")

    model.scale(1)
    wait_for(lambda: names(model.pods("worker")) == {workers[1]}, "the warmest to be left")

    router_status["idle_seconds"] = 100
    model.change(autoscaling={"minReplicas": 0, "maxReplicas": 4, "idleSeconds": 1})
    model.wait_for_condition("Ready", "True", "Asleep")
    generation = model.get()["metadata"]["generation"]
    router_status.update(workers=[], idle_seconds=0, queued_requests=50)
    # Waking lasts only until the scheduler refuses the pod, since this cluster has no node.
    wait_for(lambda: model.deployment("worker")["spec"]["replicas"] == 1, "one worker to start")
    assert model.get()["metadata"]["generation"] == generation
    assert condition(model.get(), "Ready")["observedGeneration"] == generation

    refused = kube.kubectl("scale", "rmodel/auto", "--replicas=3", "-n", namespace, check=False)
    assert "autoscaling.minReplicas" in refused.stderr


@pytest.mark.full
def test_a_namespaces_editors_and_viewers_have_their_rights(kube, namespace):
    def may(user, verb, *resource):
        asked = "auth", "can-i", verb, *resource, f"--as={user}", "-n", namespace
        return kube.kubectl(*asked, check=False).stdout.strip() == "yes"

    for role in ("view", "edit"):
        kube.kubectl(
            "-n",
            namespace,
            "create",
            "rolebinding",
            role,
            f"--clusterrole={role}",
            f"--user={role}",
        )
    wait_for(lambda: may("edit", "create", "routedmodels"), "the roles to be aggregated")
    assert may("edit", "patch", "routedmodels", "--subresource=scale")
    assert may("view", "list", "modelendpoints")
    assert not may("view", "create", "routedmodels")
