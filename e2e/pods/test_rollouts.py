"""Replacing pods under streaming load fails no request and cuts no stream."""

import pytest

from harness import chart
from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.model import SLOW, is_rolled_out, names
from harness.waiting import holds, wait_for

pytestmark = pytest.mark.full

# About 45 s: longer than Kubernetes's default grace period.
LONG_TOKENS = 750


@pytest.fixture(scope="module")
def shared_model(module_namespace):
    return module_namespace.deploy("chat", replicas=2, worker={"args": SLOW})


@pytest.fixture
def model(shared_model):
    return shared_model.wait_until_settled()


def streams(model, tokens):
    """Long streams meet every stopping pod, and short ones every change of endpoints."""
    return [chat_request(model, new_chat(20), count) for count in [tokens] * 6 + [4] * 2]


def roll(model, load, *components):
    old = {component: names(model.pods(component)) for component in components}
    model.restart(*components)
    for component in components:
        model.wait_until_replaced(component, old[component])
    model.wait_until_settled()
    load.wait_for_more()


def test_workers_routers_and_nats_roll_under_long_streams(client, model):
    with client.load(*streams(model, LONG_TOKENS)) as load:
        load.wait_for_more()
        roll(model, load, "worker")
        roll(model, load, "router")
        roll(model, load, "nats")
        roll(model, load, "worker", "router")
    assert max(reply["seconds"] for reply in load.replies()) > 40
    assert_chats_hit_their_caches(client, model, chats=2)


def test_scaling_down_and_up_under_load(client, model):
    with client.load(*streams(model, 100)) as load:
        for replicas in (4, 2, 4, 2):
            model.scale(replicas)
            assert len(model.wait_until_settled().pods("worker")) == replicas
            load.wait_for_more()


def test_restarting_the_operator_replaces_no_pod(kube, model):
    def pods():
        return names([*model.pods("worker"), *model.pods("router"), *model.pods("nats")])

    before = pods()
    kube.kubectl("delete", "pod", "--all", "-n", chart.NAMESPACE)
    # The repair shows that the new operator has been over this model.
    model.kubectl("delete", "poddisruptionbudget/chat-worker")
    wait_for(lambda: kube.get("PodDisruptionBudget", "chat-worker", model.namespace), "a repair")
    holds(lambda: pods() == before, "the same pods", seconds=5)


def test_a_stalled_worker_rollout_is_reported_and_routers_still_roll(client, model):
    workers, routers = names(model.pods("worker")), names(model.pods("router"))
    with client.load(*streams(model, 100)) as load:
        model.change(worker={"args": ["--no-such-flag"]}, rollout={"deadlineSeconds": 10})
        model.wait_for_condition("RolledOut", "False", naming="keeps crashing")
        model.restart("router")
        model.wait_until_replaced("router", routers)
        wait_for(lambda: is_rolled_out(model.deployment("router")), "the routers to roll out")
        load.wait_for_more()
        model.wait_for_condition("Ready", "True")
        model.change(worker={"args": SLOW}, rollout={"deadlineSeconds": None})
        model.wait_for_condition("RolledOut", "True")
    assert names(model.wait_until_settled().pods("worker")) == workers


def test_a_new_block_size_rolls_out_with_no_spare_worker(client, model):
    def replaced():
        workers = model.pods("worker")
        sizes.append(len(workers))
        return old.isdisjoint(names(workers))

    old, sizes = names(model.pods("worker")), []
    with client.load(*streams(model, 50)):
        model.change(worker={"args": [*SLOW, "--block-size", "32"]}, rollout={"maxSurge": 0})
        wait_for(replaced, "new workers")
        model.wait_until_settled()
    assert max(sizes) == 2
    assert_chats_hit_their_caches(client, model, chats=2)


def test_a_chart_upgrade_rolls_the_routers_and_no_worker(kube, client, model, restore_chart):
    def images(component):
        return {pod["spec"]["containers"][0]["image"] for pod in model.pods(component)}

    workers = names(model.pods("worker"))
    with client.load(*streams(model, 100)) as load:
        chart.install(kube, chart.NEXT_IMAGE)
        wait_for(lambda: images("router") == {chart.NEXT_IMAGE}, "routers of the new image")
        model.wait_until_settled()
        load.wait_for_more()
    assert names(model.pods("worker")) == workers
    assert images("worker") == {chart.IMAGE}
    assert_chats_hit_their_caches(client, model, chats=2)
