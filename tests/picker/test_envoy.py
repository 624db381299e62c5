"""The picker behind a real Envoy, in front of scripted engines."""

import asyncio
import json
import time
from types import SimpleNamespace

import aiohttp
import pytest

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.picker.server import Picker, PickerServer
from kvroute_router.requests.keys import ApiKeys
from kvroute_router.routing.settings import RoutingSettings
from support.processes import free_port
from support.proxied import CHAT, HELLO, STREAM, Proxied
from support.scripted import DONE, answer, chat_event, event
from support.waiting import until


@pytest.fixture
async def start(processes, caplog, monkeypatch, pytestconfig):
    """`proxy` keeps the pool and its metrics. No request goes through its public port."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.rig.envoy import command

    async with Proxied() as proxy:

        async def start(*scripts, keys=None, engine_key=None, envoy=None, **settings):
            await proxy.start(*scripts, **settings)
            picker = Picker(
                proxy.director, proxy.server.budget, lambda: keys, EngineKeys(engine_key)
            )
            server = PickerServer(picker, 100, lambda: True)
            port = await server.start("127.0.0.1", 0, (envoy or {}).get("tls", True))
            proxy.push_async_callback(server.close, 0)
            process = processes.spawn("envoy", command(public := free_port(), port, **envoy or {}))
            await asyncio.to_thread(process.wait_for_port, public)
            session = aiohttp.ClientSession(f"http://127.0.0.1:{public}")
            proxy.http = await proxy.enter_async_context(session)
            return SimpleNamespace(proxy=proxy, envoy=process, server=server, post=proxy.post)

        yield start
        assert proxy.server.budget.free_bytes == proxy.server.budget.max_bytes
    assert [r.getMessage() for r in caplog.get_records("call") if r.exc_info] == []


def address(engine):
    return engine.url.removeprefix("http://")


async def begin_and_hang(call):
    call.begin(chat_event("Hello"))
    await call.hang()


async def test_a_large_body_and_a_long_stream_pass_whole(start):
    async def talk(call):
        call.begin()
        for at in range(0, len(events), 10):
            call.send(*events[at : at + 10])
            await asyncio.sleep(0)
        call.end()

    events = [*(chat_event(f" {n}") for n in range(5000)), chat_event("x" * 200_000, "stop"), DONE]
    gateway = await start(talk)
    body = json.dumps(
        STREAM
        | {
            "stream_options": {"include_usage": True},
            "user": "".join(f"{n:08}" for n in range(2**20)),
        }
    ).encode()
    response = await gateway.post(body)
    assert len(body) > 8 * 2**20
    assert gateway.proxy.engines[0].calls[0].body == body
    assert response.data == b"".join(events)
    assert response.headers["x-kvroute-worker"] == "w0"
    assert await gateway.proxy.outcomes() == {"ok": 1}


async def test_only_the_gateways_subset_is_chosen_from(start):
    gateway = await start(answer, answer, answer, envoy={"tls": False})
    first, second, third = map(address, gateway.proxy.engines)
    for subset, expected in ((f"{third},{second}", "w1"), (third, "w2"), (first, "w0")):
        response = await gateway.post(HELLO, headers={"x-subset": subset})
        assert response.headers["x-kvroute-worker"] == expected
    assert [len(engine.calls) for engine in gateway.proxy.engines] == [1, 1, 1]
    gateway.proxy.report("w2", state="draining")
    await until(lambda: gateway.proxy.fleet.workers["w2"].state == "draining", "the drain")
    for subset in (third, "127.0.0.1:1", ","):
        assert (await gateway.post(HELLO, headers={"x-subset": subset})).status == 503


async def test_keys_routes_and_ranks_are_the_proxys(start):
    gateway = await start(keys=ApiKeys(b"client salt=s"), engine_key="engine")
    engine, other = await gateway.proxy.add(ranks=2), await gateway.proxy.add()
    key = {"authorization": "Bearer client"}
    assert (await gateway.post(HELLO)).status == 401
    assert (await gateway.post(HELLO, "/v1/load_lora_adapter", headers=key)).status == 404
    assert (await gateway.post(b"{", headers=key)).status == 400
    async with gateway.proxy.http.get("/v1/models", headers=key) as listing:
        assert [model["id"] for model in (await listing.json())["data"]] == ["m"]
    refused = await gateway.post(HELLO, "/v1/messages")
    assert json.loads(refused.data)["type"] == "error"
    assert not engine.calls
    wishes = {"x-data-parallel-rank": "1", "x-gateway-destination-endpoint": address(other)}
    assert (await gateway.post(HELLO, headers={"x-api-key": "client", **wishes})).status == 200
    (call,) = engine.calls
    assert call.headers["authorization"] == "Bearer engine"
    assert (call.headers.getall("x-data-parallel-rank"), call.headers.get("x-api-key")) == (
        ["0"],
        None,
    )
    assert call.json["cache_salt"] == "s"


async def test_a_streams_usage_is_counted_and_hidden_from_a_client_that_did_not_ask(start):
    async def talk(call):
        assert call.json["stream_options"]["include_usage"]
        counts = {"prompt_tokens": 70, "completion_tokens": 400, "total_tokens": 470}
        usage = event({"choices": [], "usage": counts})
        call.begin(said, usage[:20])
        await until(lambda: gateway.proxy.core.traffic.recent_ttfts(time.monotonic()), "a token")
        call.end(usage[20:], DONE)

    said = chat_event("Hello", "stop")
    gateway = await start(talk, keys=ApiKeys(b"client tpm=100"))
    key = {"authorization": "Bearer client"}
    assert (await gateway.post(HELLO | {"stream": True}, headers=key)).data == said + DONE
    refused = await gateway.post(STREAM, headers=key)
    assert (refused.status, "retry-after" in refused.headers) == (429, True)


async def test_no_lease_outlives_a_client_an_engine_or_the_gateway(start):
    gateway = await start(begin_and_hang)
    proxy, (engine,) = gateway.proxy, gateway.proxy.engines

    async def open_stream():
        response = await proxy.http.post(CHAT, json=STREAM)
        await response.content.readline()
        assert proxy.core.in_flight.open_leases == 1
        return response

    (await open_stream()).close()
    assert await proxy.outcomes() == {"cancelled": 1}
    await until(lambda: engine.calls[0].closed_by_router, "the engine to be told")

    response = await open_stream()
    engine.calls[1].die()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert sum((await proxy.outcomes()).values()) == 2

    response = await open_stream()
    gateway.envoy.kill()
    assert sum((await proxy.outcomes()).values()) == 3
    response.close()


async def test_a_picker_that_stops_lets_streams_finish_and_then_cuts_them(start):
    gateway = await start(begin_and_hang)
    proxy, (engine,) = gateway.proxy, gateway.proxy.engines
    finishing, cut = [await proxy.http.post(CHAT, json=STREAM) for _ in range(2)]
    draining = asyncio.create_task(gateway.server.close(60))
    await asyncio.sleep(0)
    engine.calls[0].end(chat_event("", "stop"), DONE)
    assert (await finishing.read()).endswith(DONE)
    assert not draining.done()
    await asyncio.gather(gateway.server.close(0), draining)
    with pytest.raises(aiohttp.ClientPayloadError):
        await cut.read()
    assert await proxy.outcomes() == {"ok": 1, "cancelled": 1}
    await until(lambda: engine.calls[1].closed_by_router, "the engine to be told")


async def test_a_held_request_leaves_the_queue_with_its_client(start):
    gateway = await start(routing=RoutingSettings(wake_seconds=60))
    held = asyncio.create_task(gateway.post(HELLO))
    await until(lambda: gateway.proxy.core.queue, "the request to be held")
    held.cancel()
    assert await gateway.proxy.outcomes() == {"cancelled": 1}


async def test_a_worker_that_fails_or_is_gone_is_blamed(start):
    async def fail(call):
        call.reply({"error": {"message": "no"}}, status=500)

    gateway = await start(fail)
    assert (await gateway.post(HELLO)).status == 500
    await gateway.proxy.engines[0].close()
    assert (await gateway.post(HELLO)).status == 503
    assert await gateway.proxy.outcomes() == {"failed": 2}


async def test_a_stored_response_is_found_again_when_replies_are_shown(start):
    async def store(call):
        call.reply({"id": "resp_1", "object": "response"})

    gateway = await start(answer, store)
    only = {"x-subset": address(gateway.proxy.engines[1])}
    await gateway.post({"model": "m", "input": "hi"}, "/v1/responses", headers=only)
    async with gateway.proxy.http.get("/v1/responses/resp_1") as found:
        assert found.headers["x-kvroute-worker"] == "w1"


@pytest.mark.parametrize(
    ("modes", "status"),
    [({"response_body_mode": "NONE"}, 200), ({"request_body_mode": "BUFFERED"}, 500)],
)
async def test_other_body_modes_work_or_are_named(start, modes, status):
    gateway = await start(answer, envoy=modes)
    response = await gateway.post(STREAM)
    assert response.status == status
    assert (DONE if status == 200 else b"FULL_DUPLEX_STREAMED") in response.data
    await gateway.proxy.outcomes()
