"""Many models behind one URL: changes under load fail no request and restart no other pod."""

from collections import Counter, defaultdict

import pytest

from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, is_whole, new_chat
from harness.endpoint import Endpoint
from harness.model import SLOW, names
from harness.waiting import wait_for

pytestmark = pytest.mark.full

TURNS = 5
CONVERSATIONS_PER_STEP = 40


@pytest.fixture
def endpoint(kube, client, namespace):
    return Endpoint(kube, namespace.name, "llm", client=client)


def asking(name, model, messages, max_tokens=4):
    request = chat_request(model, messages, max_tokens)
    return request | {"body": request["body"] | {"model": name}}


def restarts(kube, namespace):
    """By pod."""
    return {
        pod["metadata"]["uid"]: sum(
            container["restartCount"]
            for kind in ("containerStatuses", "initContainerStatuses")
            for container in pod["status"].get(kind, ())
        )
        for pod in kube.list("Pod", namespace.name)
    }


def test_a_model_an_adapter_and_a_canary_are_added_under_load(kube, client, namespace, endpoint):
    def end_step(name):
        """Takes every conversation that has ended since the last step, and more after that."""

        def ended():
            turns = defaultdict(list)
            for reply in load.replies():
                turns[reply["conversation"]].append(reply)
            return {key: each for key, each in turns.items() if len(each) == TURNS}

        wanted = len(ended()) + CONVERSATIONS_PER_STEP
        whole = wait_for(lambda: len(found := ended()) >= wanted and found, "more conversations")
        load.assert_whole()
        fresh = [whole[key] for key in whole.keys() - counted]
        counted.update(whole)
        usages = [reply["usage"] for turns in fresh for reply in turns]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        hit_rates[name] = round(100 * cached / sum(usage["prompt_tokens"] for usage in usages), 1)
        homes = Counter("+".join(sorted({r["worker"][:2] for r in turns})) for turns in fresh)
        print(f"{name}: hit rate {hit_rates[name]}%, conversations by model {dict(homes)}")
        return homes

    def set_weights(**weights):
        def is_read():
            for listing in endpoint.ask_routers("/pools"):
                read = [each["weight"] for route in listing["routes"] for each in route["backends"]]
                assert read == [*weights.values()], listing
            return True

        endpoint.route("chat", **weights)
        wait_for(is_read, f"the routers to take {weights}", timeout=30)

    first = namespace.deploy("v1", endpoint="llm", model="example/v1", replicas=2)
    first.wait_until_settled()
    set_weights(v1=100)
    before, counted, hit_rates = restarts(kube, namespace), set(), {}
    chats = [asking("chat", first, new_chat(300)) | {"turns": TURNS}] * 6
    with client.load(*chats) as load:
        end_step("at the start")

        namespace.deploy("v2", endpoint="llm", model="example/v2").wait_until_settled()
        set_weights(v1=100, v2=0)
        assert set(end_step("a second model")) == {"v1"}

        first.change(adapters=[{"name": "sql", "path": "example/sql"}])
        first.wait_for_condition("RolledOut", "True")
        messages = new_chat()
        (reply,) = client.send(asking("sql", first, messages))
        assert is_whole(reply, 4), reply
        end_step("an adapter")
        (again,) = client.send(asking("sql", first, messages))
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, again

        set_weights(v1=90, v2=10)
        homes = end_step("10%") + end_step("10%, later")
        assert set(homes) == {"v1", "v2"} and homes["v2"] < homes.total() / 4, homes
        start = hit_rates["at the start"]
        assert start > 60 and all(abs(rate - start) <= 3 for rate in hit_rates.values()), hit_rates

        set_weights(v1=0, v2=100)
        end_step("100%")
        assert set(end_step("100%, later")) == {"v2"}
    print(f"{len(load.replies())} requests")
    after = restarts(kube, namespace)
    assert before.items() < after.items() and len(after) == len(before) + 1


def test_a_model_moves_onto_an_endpoint_under_load(kube, client, namespace, endpoint):
    def streams(url):
        return [chat_request(model, new_chat(20), tokens, url) for tokens in (150, 150, 4, 4)]

    def is_listed():
        for status in endpoint.ask_routers(f"/status?pool={namespace.name}_chat"):
            assert any(worker["state"] == "ready" for worker in status["workers"]), status
        return True

    model = namespace.deploy("chat", replicas=2, worker={"args": SLOW}).wait_until_settled()
    endpoint.wait_for_condition("RolledOut", "True")
    with client.load(*streams(model.url)) as at_old_url:
        at_old_url.wait_for_more()
        model.change(endpoint="llm")
        wait_for(is_listed, "the endpoint to list the model")
        with client.load(*streams(endpoint.url)) as at_new_url:
            model.wait_for_condition("RolledOut", "True")
            own = f"{model.selector},app.kubernetes.io/component!=worker"
            wait_for(lambda: not kube.list("Pod", namespace.name, own), "its own routers to end")
            at_old_url.wait_for_more()
            at_new_url.wait_for_more()
    assert names(kube.list("Deployment", namespace.name, model.selector)) == {"chat-worker"}
    assert model.get()["status"]["url"] == endpoint.url
    model.spec["endpoint"] = "llm"
    model.wait_for_condition("CacheRouting", "True")
    assert_chats_hit_their_caches(client, model, chats=2, urls=[model.url, endpoint.url])


def test_a_model_on_an_endpoint_sleeps_and_wakes_beside_a_broken_one(client, namespace, endpoint):
    broken = namespace.deploy("broken", endpoint="llm", model="b", worker={"args": ["--no-such"]})
    model = namespace.deploy(
        "sleepy",
        endpoint="llm",
        adapters=[{"name": "sql", "path": "example/sql"}],
        autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 15},
    )
    model.wait_for_condition("Ready", "True", naming="Asleep")
    wait_for(lambda: not model.pods("worker"), "no worker")
    (listing,) = client.send({"url": f"{endpoint.url}/v1/models"})
    assert "example/small" in listing["text"] and "sql" in listing["text"]
    replies = client.send(*(asking(n, model, new_chat(20)) for n in ["sql", "example/small"] * 10))
    assert [reply for reply in replies if not is_whole(reply, 4)] == []
    broken.wait_for_condition("Ready", "False", naming="CrashLoop")
    endpoint.wait_for_condition("Ready", "True")
