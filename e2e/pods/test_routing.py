"""The smallest RoutedModel gives a cache-routed OpenAI endpoint."""

import json

import pytest

from harness.chart import IMAGE
from harness.chats import assert_chats_hit_their_caches
from harness.waiting import wait_for


@pytest.fixture(scope="module")
def model(module_namespace):
    return module_namespace.deploy("chat", replicas=3).wait_until_settled()


def test_the_url_in_the_status_lists_the_model(client, model):
    (reply,) = client.send({"url": model.get()["status"]["url"] + "/v1/models"})
    assert [entry["id"] for entry in json.loads(reply["text"])["data"]] == ["example/small"]


def test_chats_through_the_service_hit_their_caches(client, model):
    homes = assert_chats_hit_their_caches(client, model, chats=20, turns=3)
    assert len(homes) > 1, "one worker took every chat"


def test_a_chat_finds_its_cache_through_either_router(client, model):
    first, second = model.router_urls()
    assert_chats_hit_their_caches(client, model, urls=[first, second])
    assert_chats_hit_their_caches(client, model, urls=[second, first])


def test_the_status_shows_workers_hit_rate_and_healthy_routing(client, model):
    def shown():
        assert_chats_hit_their_caches(client, model, chats=1, turns=3)
        header, row = model.kubectl("get", "rmodel").stdout.splitlines()
        assert "example/small" in row and "%" in row, (header, row)
        return True

    wait_for(shown, "kubectl get to show a hit rate")
    model.wait_for_condition("CacheRouting", "True")
    wait_for(lambda: model.get()["status"]["readyReplicas"] == 3, "three ready workers")


def test_every_pod_runs_where_the_restricted_level_is_enforced(kube, model):
    plain = kube.kubectl("run", "plain", f"--image={IMAGE}", "-n", model.namespace, check=False)
    assert 'violates PodSecurity "restricted' in plain.stderr
    assert [len(model.pods(part)) for part in ("worker", "router", "nats")] == [3, 2, 1]
