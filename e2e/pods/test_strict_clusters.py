"""A cluster that chooses the user ids, as OpenShift does, and what its users then see."""

import pytest

from harness import chart
from harness.chats import assert_chats_hit_their_caches
from harness.kube import condition
from harness.model import is_ready, names
from harness.waiting import wait_for

pytestmark = pytest.mark.full

UID = 1000660000
# What OpenShift's admission would add to each pod.
ASSIGNED = {"spec": {"securityContext": {"runAsUser": UID, "fsGroup": UID}}}


@pytest.fixture(scope="module")
def shared_model(kube, module_namespace):
    chart.install(
        kube,
        arbitraryUser=True,
        mesh="ambient",
        networkPolicy=True,
        **{"podSecurityContext.runAsUser": UID},
    )
    yield module_namespace.deploy(
        "chat",
        worker={"podTemplate": ASSIGNED},
        router={"replicas": 1, "podTemplate": ASSIGNED},
        natsPodTemplate=ASSIGNED,
    )
    chart.install(kube)


@pytest.fixture
def model(shared_model):
    return shared_model.wait_until_settled()


def test_every_pod_runs_restricted_under_the_clusters_user(kube, client, model):
    pods = kube.list("Pod", model.namespace) + kube.list("Pod", chart.NAMESPACE)
    for pod in pods:
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            assert "runAsUser" not in container["securityContext"] or not is_ready(pod), pod
    for name in names(model.pods("worker") + model.pods("router")):
        assert model.kubectl("exec", name, "--", "id", "-u").stdout.strip() == str(UID)
    assert_chats_hit_their_caches(client, model)


def test_a_real_engines_pod_is_admitted_there_too(module_namespace, model):
    real = module_namespace.deploy(
        "real", engine="vllm", router={"replicas": 1, "resources": {"requests": {"cpu": "10m"}}}
    )
    wait_for(lambda: real.pods("worker"), "the restricted namespace to admit the pod")
    real.kubectl("delete", "rmodel/real")


def test_downloads_outlive_a_container_restart(model):
    def engine():
        (pod,) = model.pods("worker")
        return pod["status"]["containerStatuses"][0]

    def run(script):
        return model.kubectl("exec", worker, "--", "sh", "-c", script).stdout

    (worker,) = names(model.pods("worker"))
    run('mkdir -p "$HF_HOME/hub" && echo weights >"$HF_HOME/hub/blob" && kill 1')
    wait_for(lambda: engine()["restartCount"] == 1 and engine()["ready"], "the engine to restart")
    assert run('cat "$HF_HOME/hub/blob"') == "weights\n"


def test_a_worker_deleted_as_it_starts_does_not_wait_out_its_grace(kube, model):
    def starting():
        new = [pod for pod in model.pods("worker") if pod["metadata"]["name"] not in before]
        statuses = [each for pod in new for each in pod["status"].get("initContainerStatuses", ())]
        return any("running" in each["state"] for each in statuses) and names(new).pop()

    before = names(model.pods("worker"))
    model.scale(2)
    name = wait_for(starting, "a new sidecar to start")
    model.scale(1)
    model.kubectl("wait", "--for=delete", f"pod/{name}", "--timeout=90s")


def test_kubectl_get_shows_a_failing_rollout(model):
    def shown(word):
        return word in model.kubectl("get", "rmodel/chat", "--no-headers").stdout.split()

    assert shown("Complete")
    model.change(worker={"args": ["--no-such-flag"]})
    wait_for(lambda: shown("CrashLoop"), "the cause in the table")
    assert condition(model.get(), "Reconciling")["status"] == "True"
    model.change(rollout={"deadlineSeconds": 10})
    model.wait_for_condition("Stalled", "True")
    assert shown("Stalled") and shown("True")
