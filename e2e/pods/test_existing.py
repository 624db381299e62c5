"""A model in front of a plain Deployment that is not ours."""

import pytest

from harness.chart import IMAGE
from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.model import is_rolled_out, names
from harness.waiting import holds, wait_for
from kvroute_operator.manifests.pods import RESTRICTED

pytestmark = pytest.mark.full

LABELS = {"app": "my-engine"}
ARGUMENTS = ["mocker", "--model", "example/small", "--host", "0.0.0.0", "--port", "8000"]
ARGUMENTS += ["--speedup", "0.3"]
EVENTS = ["--events", "tcp://*:5557", "--replay", "tcp://*:5558"]


def run_engines(namespace, arguments):
    """They have no preStop hook, and cut their streams when signalled, as vLLM does."""
    container = {
        "name": "engine",
        "image": IMAGE,
        "args": arguments,
        "securityContext": RESTRICTED,
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 2},
    }
    template = {"metadata": {"labels": LABELS}, "spec": {"containers": [container]}}
    spec = {"replicas": 2, "selector": {"matchLabels": LABELS}, "template": template}
    namespace.apply("Deployment", "my-engine", "apps/v1", spec=spec)


def test_a_plain_deployment_is_routed_to_exactly_and_left_alone(kube, client, namespace):
    def deployment():
        return kube.get("Deployment", "my-engine", namespace.name)

    def pods():
        found = kube.list("Pod", namespace.name, "app=my-engine")
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def is_followed(count):
        assert is_rolled_out(deployment())
        addresses = {f"{pod['status']['podIP']}:8000" for pod in pods()}
        for answer in model.ask_routers("/workers"):
            found = {
                w["worker"] for w in answer["workers"] if w["state"] == "ready" and w["synced"]
            }
            assert found == addresses, answer
        return len(addresses) == count == model.get()["status"]["readyReplicas"]

    def settle(count):
        wait_for(lambda: is_followed(count), f"{count} engines to be followed")

    model = namespace.deploy("chat", existing={"selector": LABELS})
    model.wait_for_condition("Ready", "False", naming="NoPods")
    run_engines(namespace, ARGUMENTS)
    model.wait_for_condition("Ready", "True")
    model.wait_for_condition("CacheRouting", "False", naming='"endpoint":"tcp://*:5557"')

    with client.load(*(chat_request(model, new_chat(20), n) for n in (4, 4, 60, 60))) as load:
        load.wait_for_more()
        run_engines(namespace, ARGUMENTS + EVENTS)
        settle(2)
        model.wait_for_condition("CacheRouting", "True", naming="Exact")
        for count in (3, 1, 2):
            model.kubectl("scale", "deployment/my-engine", f"--replicas={count}")
            settle(count)
            load.wait_for_more()
        model.kubectl("rollout", "restart", "deployment/my-engine")
        settle(2)
        model.restart("watcher")
        model.kubectl("rollout", "status", "deployment/chat-watcher", "--timeout=3m")
        settle(2)
        load.wait_for_more()
    print(f"{len(load.replies())} requests, none failed")
    assert_chats_hit_their_caches(client, model)
    model.wait_for_condition("CacheRouting", "True", naming="Exact")

    before = deployment()["metadata"]["resourceVersion"], names(pods())
    model.kubectl("delete", "rmodel/chat")
    wait_for(lambda: names(kube.list("Deployment", namespace.name)) == {"my-engine"}, "ours to go")
    wait_for(lambda: not kube.list("Service", namespace.name), "the Services to go")
    holds(
        lambda: (deployment()["metadata"]["resourceVersion"], names(pods())) == before,
        "the Deployment and its pods as they were",
        seconds=3,
    )
