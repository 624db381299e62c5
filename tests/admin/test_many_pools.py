"""One router before several pools of mockers, from a models file."""

import asyncio
import contextlib
import json
from collections import Counter
from types import SimpleNamespace

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvroute.local_pool import local_pool
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router import app
from kvroute_router.config import RouterConfig
from kvroute_router.models import supervisor
from kvroute_router.proxy.settings import ProxySettings
from kvroute_sidecar.config import SidecarConfig
from support.pool import chat
from support.waiting import until

ANY_PORT = "tcp://127.0.0.1:0"
POOLS = [{"pool": "v1"}, {"pool": "v2"}]
SYSTEM = {**chat(400, "system")["messages"][0], "role": "system"}


def route(*weights, name="chat"):
    backends = [{"pool": each["pool"]} for each in POOLS]
    for backend, weight in zip(backends, weights, strict=False):
        backend["weight"] = weight
    return {"name": name, "backends": backends}


@pytest.fixture
async def start(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "RELOAD_SECONDS", 0.02)
    monkeypatch.setattr(supervisor, "LINGER_SECONDS", 0.05)
    path = tmp_path / "models.yaml"
    async with contextlib.AsyncExitStack() as stack:

        async def start(pools=POOLS, routes=(), **proxy):
            path.write_text(json.dumps({"pools": pools, "routes": routes}))
            sidecars = []
            for name in ("v1", "v2"):
                config = MockerConfig(
                    model=f"m-{name}", events=ANY_PORT, replay=ANY_PORT, speedup=50
                )
                engine = await stack.enter_async_context(Mocker(config))
                ends = {"engine_url": engine.url, "events": engine.events, "replay": engine.replay}
                sidecars.append(SidecarConfig(pool=name, worker_id=name, **ends))
            config = RouterConfig(
                port=0,
                admin_port=0,
                tokenizer="builtin",
                models_file=path,
                proxy=ProxySettings(**proxy),
            )
            router = await stack.enter_async_context(local_pool(config, sidecars))
            http = await stack.enter_async_context(aiohttp.ClientSession())

            async def get(url):
                async with http.get(url) as reply:
                    return await reply.json()

            async def send(model, messages=None, **headers):
                """The worker that answered, or the error's code."""
                body = {
                    "model": model,
                    "messages": messages or chat(5)["messages"],
                    "max_tokens": 2,
                }
                url = f"{router.url}/v1/chat/completions"
                async with http.post(url, json=body, headers=headers) as reply:
                    answer = await reply.json()
                    return (
                        reply.headers["x-kvroute-worker"] if reply.ok else answer["error"]["code"]
                    )

            async def rewrite(pools=POOLS, routes=()):
                before = router.table.catalog
                path.write_text(json.dumps({"pools": pools, "routes": routes}))
                await until(lambda: router.table.catalog is not before, "the file to be read")

            async def is_exact():
                workers = (await get(f"{router.admin_url}/workers"))["workers"]
                wanted = {each["pool"] for each in pools} & {"v1", "v2"}
                exact = {w["pool"] for w in workers if w["routing"] == "exact"}
                return exact == wanted and len(dict(router.table.names())) >= len(wanted)

            await router.wait_until_ready()
            await until(is_exact, "the workers")
            return SimpleNamespace(
                router=router,
                http=http,
                send=send,
                rewrite=rewrite,
                path=path,
                admin=lambda path: get(router.admin_url + path),
                public=lambda path: get(router.url + path),
            )

        yield start


async def test_one_port_serves_every_model_and_a_broken_one_hurts_no_other(start):
    others = [
        {"pool": "asleep", "model": "m-asleep"},
        {"pool": "broken", "model": ["m-broken"], "tokenizer": "/no/such/folder"},
        {"pool": "typo", "polcy": "kv"},
    ]
    pool = await start([*POOLS, *others], [route(1, 0), route(0, 1, name="*")])
    listed = {model["id"] for model in (await pool.public("/v1/models"))["data"]}
    assert listed == {"chat", "m-v1", "m-v2", "m-asleep"}
    asked = ("m-v1", "m-v2", "chat", "a-vendors-name", "m-asleep", "m-broken")
    answers = [await pool.send(model) for model in asked]
    assert answers == ["v1", "v2", "v1", "v2", "no_worker_available", "no_worker_available"]

    found = await pool.admin("/pools")
    problems = {each["pool"]: each["problem"] for each in found["pools"]}
    assert "/no/such/folder" in problems["broken"] and "polcy" in problems["typo"]
    assert [(b["requests"], b["failed"]) for b in found["routes"][0]["backends"]] == [(2, 0)] * 2
    assert [w["worker"] for w in (await pool.admin("/status?pool=v2"))["workers"]] == ["v2"]
    for query, code in (
        ("", "pool_required"),
        ("?pool=x", "pool_not_found"),
        ("?pool=broken", "pool_not_running"),
    ):
        assert (await pool.admin(f"/status{query}"))["error"]["code"] == code
    async with pool.http.get(f"{pool.router.admin_url}/metrics") as reply:
        families = list(text_string_to_metric_families(await reply.text()))
    (requests,) = [family for family in families if family.name == "kvroute_requests"]
    served = {
        s.labels["pool"]: s.value
        for s in requests.samples
        if s.value and s.labels["outcome"] == "ok"
    }
    assert served == {"v1": 2, "v2": 2}
    encoders = [pool.router.table.pools[name].prompts.encoder for name in ("v1", "v2")]
    assert encoders[0].cache is encoders[1].cache


async def test_weights_split_new_conversations_and_move_none_until_a_weight_is_zero(start):
    pool = await start(routes=[route(100, 0)])

    async def turn(messages):
        messages += chat(40, f"{id(messages)} {len(messages)}")["messages"]
        worker = await pool.send("chat", messages)
        messages.append({"role": "assistant", "content": "yes"})
        return worker

    old = [[SYSTEM] for _ in range(12)]
    assert {await turn(messages) for messages in old} == {"v1"}
    await pool.rewrite(routes=[route(50, 50)])
    new = [[SYSTEM] for _ in range(40)]
    homes = [await turn(messages) for messages in new]
    assert min(Counter(homes)[name] for name in ("v1", "v2")) >= 6
    for weights in ((1, 99), (99, 1)):
        await pool.rewrite(routes=[route(*weights)])
        assert [await turn(messages) for messages in old + new] == ["v1"] * len(old) + homes
    await pool.rewrite(routes=[route(0, 100)])
    assert {await turn(messages) for messages in old} == {"v2"}


async def test_pools_come_change_and_go_with_no_failed_request(start):
    pool, answers = await start(POOLS[:1]), Counter()
    table = pool.router.table

    async def load():
        while True:
            answers[await pool.send("m-v1")] += 1

    loading = asyncio.create_task(load())
    assert await pool.send("m-v2") == "model_not_found"
    first = table.pools["v1"]
    await pool.rewrite([{"pool": "v1", "queue-seconds": 7}, {"pool": "v2"}])
    await until(
        lambda: table.pools["v1"] is not first and "m-v2" in dict(table.names()), "the pools"
    )
    assert await pool.send("m-v2") == "v2"

    pool.path.write_text("pools: [")

    async def has_problem():
        return (await pool.admin("/pools"))["problems"]

    await until(has_problem, "the broken file to be noticed")
    await pool.rewrite([{"pool": "v1", "queue-seconds": "soon"}])
    assert table.pools["v1"].settings.routing.queue_seconds == 7
    assert await pool.send("m-v2") == "model_not_found"
    await until(lambda: len(pool.router.pools._tasks) == 2, "the old pools to stop")
    loading.cancel()
    assert set(answers) == {"v1"}


async def test_workers_of_several_models_under_one_name_get_a_pool_each():
    async with contextlib.AsyncExitStack() as stack:
        sidecars = []
        for name in ("a0", "b0", "a1", "b1"):
            engine = await stack.enter_async_context(Mocker(MockerConfig(model=name[0])))
            sidecars.append(SidecarConfig(pool="default", worker_id=name, engine_url=engine.url))
        config = RouterConfig(
            port=0, admin_port=0, tokenizer="builtin", mixed_pool="default", min_workers=4
        )
        router = await stack.enter_async_context(local_pool(config, sidecars))
        await router.wait_until_ready()

        def members():
            return sorted(sorted(pool.core.fleet.workers) for pool in router.table.pools.values())

        await until(lambda: members() == [["a0", "a1"], ["b0", "b1"]], "the workers to be sorted")
        router.table.index_names()
        http = await stack.enter_async_context(aiohttp.ClientSession(router.url))
        for model in "abab":
            body = chat(5, model=model, max_tokens=1)
            async with http.post("/v1/chat/completions", json=body) as reply:
                assert reply.headers["x-kvroute-worker"][0] == model


async def test_a_forgotten_response_is_found_in_any_pool_and_counts_as_one_request(start, tmp_path):
    (keys := tmp_path / "keys").write_text("k rpm=2 salt=s")
    pool = await start(routes=[route(0, 1)], api_keys_file=keys)
    pool.http.headers["authorization"] = "Bearer k"
    url = f"{pool.router.url}/v1/responses"
    body = {"model": "chat", "input": "hello", "max_output_tokens": 2}
    async with pool.http.post(url, json=body) as reply:
        stored = (await reply.json())["id"]
    await pool.rewrite(routes=[route(1e9, 1e-9)])
    later = {**body, "previous_response_id": stored}
    for method, address, sent in (("GET", f"{url}/{stored}", None), ("POST", url, later)):
        pool.router.table.pools["v2"].core.responses.expire(float("inf"))
        async with pool.http.request(method, address, json=sent) as reply:
            assert (reply.status, reply.headers["x-kvroute-worker"]) == (200, "v2")
            assert (await reply.json())["model"] == "m-v2"
    async with pool.http.post(url, json=body) as reply:
        assert reply.status == 429
