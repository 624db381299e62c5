"""The pool follows its load, sleeps, wakes, and gives up its coldest cache first."""

from contextlib import contextmanager
from itertools import groupby

import pytest

from harness import chart
from harness.client import chat_request, is_whole, new_chat
from harness.model import SLOW, names
from harness.waiting import holds, wait_for

pytestmark = pytest.mark.full


def watch_sizes(processes, model):
    """Returns a function that lists every size that the pool has been given, in order."""
    wait_for(lambda: model.deployment("worker"), "the workers' Deployment")
    argv = ["kubectl", "get", f"deployment/{model.name}-worker", "-n", model.namespace, "--watch"]
    watch = processes.spawn("sizes", [*argv, r'--output=jsonpath={.spec.replicas}{"\n"}'])
    wait_for(lambda: watch.log, "the watch to start")
    return lambda: [int(size) for size, _ in groupby(watch.log.split())]


@contextmanager
def without_routers(kube, model):
    nodes = names(kube.list("Node"))
    kube.kubectl("cordon", *nodes)
    try:
        model.kubectl("delete", "pod", *names(model.pods("router")), "--force", "--grace-period=0")
        yield
    finally:
        kube.kubectl("uncordon", *nodes)


def test_a_step_in_load_scales_up_without_overshoot_and_down_after(
    kube, client, namespace, processes
):
    scale_down_seconds = 20
    model = namespace.deploy(
        "elastic",
        router={"replicas": 1},
        worker={"args": [*SLOW, "--startup-seconds", "20"]},
        autoscaling={
            "maxReplicas": 8,
            "targetActiveRequests": 3,
            "scaleUpSeconds": 2,
            "scaleDownSeconds": scale_down_seconds,
        },
    )
    sizes = watch_sizes(processes, model.wait_until_settled())

    with client.load(*[chat_request(model, new_chat(20), 60)] * 12):
        wait_for(lambda: model.get()["status"]["readyReplicas"] == 4, "four ready workers")
        assert model.get()["status"]["autoscaling"]["reason"]
        holds(lambda: sizes()[-1] == 4, "four workers", scale_down_seconds + 5)
    rising = sizes()
    assert rising == sorted(rising)

    with without_routers(kube, model):
        holds(lambda: sizes() == rising, "no reports, no change", scale_down_seconds + 5)

    wait_for(lambda: sizes()[-1] == 1, "one worker")
    falling = sizes()[len(rising) - 1 :]
    assert falling == sorted(falling, reverse=True)
    assert model.get()["metadata"]["generation"] == 1, "the operator wrote to the spec"


def test_an_idle_model_sleeps_and_a_burst_wakes_it_once(
    kube, client, namespace, processes, restore_chart
):
    chart.install(kube, replicas=2)
    assert len(kube.list("Pod", chart.NAMESPACE)) == 2
    model = namespace.deploy(
        "sleepy", autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 15}
    )
    sizes = watch_sizes(processes, model)
    model.wait_for_condition("Ready", "True", naming="Asleep")
    wait_for(lambda: not model.pods("worker"), "no worker")
    (listing,) = client.send({"url": f"{model.url}/v1/models"})
    assert "example/small" in listing["text"]
    holds(lambda: sizes() == [1, 0], "asleep", seconds=5)

    replies = client.send(*(chat_request(model, new_chat(20), 8) for _ in range(50)))
    assert [reply for reply in replies if not is_whole(reply, 8)] == []
    assert sizes() == [1, 0, 1]


def test_scaling_down_removes_the_cold_worker_whatever_its_age(client, namespace):
    model = namespace.deploy("chat", router={"replicas": 1})
    by_age = []
    for replicas in (1, 2, 3):
        model.scale(replicas)
        by_age += names(model.wait_until_settled().pods("worker")) - set(by_age)
    oldest, _cold, youngest = by_age

    chats = {}

    def each_worker_has_a_chat():
        messages = new_chat(2000)
        chats[client.chat(model, messages)["worker"]] = messages
        return len(chats) == 3

    def operator_has_seen_hits():
        for warm in (oldest, youngest):
            assert client.chat(model, chats[warm])["worker"] == warm
        return int(model.get()["status"].get("hitRate", "0%").removesuffix("%")) > 60

    wait_for(each_worker_has_a_chat, "a chat on each worker")
    wait_for(operator_has_seen_hits, "the status to show the hits")
    model.scale(2)
    assert names(model.wait_until_settled().pods("worker")) == {oldest, youngest}
