"""Workers of two pods each start, fail, roll and scale as one, and no request fails."""

from collections import Counter

import pytest

from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.model import SLOW, names
from harness.waiting import wait_for

pytestmark = pytest.mark.full

WORKER, RANK = "kvroute.dev/worker", "kvroute.dev/node-rank"


@pytest.fixture(scope="module")
def shared_model(module_namespace):
    worker = {"nodes": 2, "args": SLOW, "hostCache": "1Gi"}
    return module_namespace.deploy("wide", replicas=2, worker=worker, router={"replicas": 1})


@pytest.fixture
def model(shared_model):
    return shared_model.wait_until_settled()


def workers(model):
    """The names of those that have pods. Each must have exactly two."""
    sizes = Counter(pod["metadata"]["labels"].get(WORKER) for pod in model.pods("worker"))
    assert set(sizes.values()) == {2}, sizes
    return set(sizes)


def a_follower(model):
    pod = next(pod for pod in model.pods("worker") if pod["metadata"]["labels"][RANK] == "1")
    return pod["metadata"]["name"], pod["metadata"]["labels"][WORKER]


def wait_for_replacement(model, *gone):
    wait_for(lambda: workers(model).isdisjoint(gone), f"workers in place of {gone}")
    return workers(model.wait_until_settled())


def streams(model):
    """Of about 12 s, so that every stopping worker has one to finish."""
    return [chat_request(model, new_chat(20), count) for count in [200] * 4 + [4]]


def test_replicas_count_workers_and_only_leaders_serve(client, model):
    assert len(workers(model)) == model.get()["status"]["readyReplicas"] == 2
    assert assert_chats_hit_their_caches(client, model) <= names(model.serving_pods())


def test_a_followers_death_replaces_its_worker_alone(client, model):
    before, (follower, worker) = workers(model), a_follower(model)
    # Streams that a dying engine has begun are lost, so these are answered whole or retried.
    request = chat_request(model, new_chat(20), 2)
    request["body"] |= {"stream": False, "stream_options": None}
    model.kubectl("exec", follower, "--", "sh", "-c", "kill 1")
    replies = client.send(*[request] * 8)
    assert [reply["status"] for reply in replies] == [200] * 8, replies
    after = wait_for_replacement(model, worker)
    assert (len(after), after & before) == (2, before - {worker})
    assert_chats_hit_their_caches(client, model)


def test_an_evicted_follower_outlives_its_leaders_drain(client, model):
    follower, worker = a_follower(model)
    with client.load(*streams(model)) as load:
        load.wait_for_more()
        model.kubectl("delete", "pod", follower, "--wait=false")
        assert len(wait_for_replacement(model, worker)) == 2
        load.wait_for_more()


def test_a_rollout_and_a_scale_down_under_load(kube, client, model):
    with client.load(*streams(model)) as load:
        old = workers(model)
        model.change(worker={"args": [*SLOW, "--block-size", "32"]})
        new = wait_for_replacement(model, *old)
        model.scale(1)
        assert workers(model.wait_until_settled()) < new
        load.wait_for_more()
    wait_for(lambda: len(kube.list("Pod", model.namespace, WORKER)) == 2, "the others to end")


def test_going_to_one_node_and_back_under_load(client, model):
    with client.load(*streams(model)) as load:
        for nodes in (1, 2):
            model.change(replicas=1, worker={"nodes": nodes})
            assert len(model.wait_until_settled().pods("worker")) == nodes
            load.wait_for_more()
