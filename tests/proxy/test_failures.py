"""Engines that fail, clients that leave, and a router that is told to stop."""

import asyncio
import json
import socket
import struct
import time

import aiohttp
import openai
import pytest

from kvroute_router.proxy import server
from kvroute_router.proxy.upstream import exchange
from kvroute_router.routing.blame import judge
from kvroute_router.routing.settings import RoutingSettings
from support.proxied import CHAT, HELLO, STREAM, raw_post
from support.scripted import DONE, STREAM_HEAD, answer, chat_event, chunk, event
from support.waiting import until

ENGINE_ERROR = event({"error": {"message": "EngineCore died", "code": 500}})


def writing(data):
    async def script(call):
        call.write(data)
        call.die()

    return script


def replying(status, body=b'{"error": {"message":"the engine\'s own"}}'):
    async def script(call):
        call.reply(body, status, b"x-cause: own\r\n")

    return script


def hanging(*events):
    async def script(call):
        if events:
            call.begin(*events)
        await call.hang()

    return script


async def resets(call):
    no_linger = struct.pack("ii", 1, 0)
    call.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    call.writer.transport.abort()


EARLY_FAILURES = {
    "closes": writing(b""),
    "resets": resets,
    "half a head": writing(b"HTTP/1.1 200 OK\r\ncontent-"),
    "not http": writing(b"SSH-2.0\r\n\r\n"),
    "endless head": writing(b"HTTP/1.1 200 OK\r\nx: " + b"y" * 100_000),
    "half a reply": writing(b"HTTP/1.1 200 OK\r\ncontent-length: 50\r\n\r\n{"),
    "a head only": writing(STREAM_HEAD),
    "half an event": writing(STREAM_HEAD + chunk(chat_event("lost")[:-9])),
    "an error event": writing(STREAM_HEAD + chunk(ENGINE_ERROR + DONE) + chunk(b"")),
    "status 500": replying(500),
    "status 503": replying(503),
}


@pytest.mark.parametrize("failure", EARLY_FAILURES)
async def test_a_failure_before_the_first_event_is_retried_elsewhere(proxy, failure):
    await proxy.start(EARLY_FAILURES[failure], answer)
    response = await proxy.post(STREAM)
    assert (response.status, response.headers["x-kvroute-worker"]) == (200, "w1")
    assert response.data.startswith(chat_event("", role="assistant"))
    assert response.data.endswith(DONE)
    assert await proxy.outcomes() == {"ok": 1}
    assert proxy.metric("retries_total") == 1


async def test_a_stream_that_has_only_its_head_can_still_be_retried(proxy):
    await proxy.start(hanging(b": ping\n\n"), answer, keep_alive_seconds=0.05)
    async with proxy.http.post(CHAT, json=STREAM) as response:
        proxy.engines[0].calls[0].die()
        assert (await response.read()).endswith(chat_event(" there", "stop") + DONE)


async def test_a_request_that_reached_no_engine_is_one_failure(proxy):
    await proxy.start(answer, answer)
    for engine in proxy.engines:
        await engine.close()
    response = await proxy.post(HELLO)
    assert (response.status, json.loads(response.data)["error"]["code"]) == (
        502,
        "engine_unreachable",
    )
    assert b"127.0.0.1" not in response.data
    assert await proxy.outcomes() == {"failed": 1}


async def test_an_engine_that_completes_no_handshake_is_given_up_on(proxy):
    await proxy.start(connect_timeout_seconds=0.01)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        await proxy.add(url=f"https://127.0.0.1:{deaf.getsockname()[1]}")
        assert b"did not accept a connection in time" in (await proxy.post(HELLO)).data


async def test_a_stall_of_the_routers_own_is_no_connect_timeout(proxy, monkeypatch):
    loop = asyncio.get_running_loop()
    connect = loop.create_connection

    async def stalls(*arguments, **options):
        time.sleep(0.6)
        return await connect(*arguments, **options)

    await proxy.start(answer, connect_timeout_seconds=0.5)
    reader, writer = await proxy.connect()
    monkeypatch.setattr(loop, "create_connection", stalls)
    writer.write(raw_post(HELLO))
    assert (await asyncio.wait_for(reader.read(), 30)).startswith(b"HTTP/1.1 200")


async def test_retries_are_limited_and_the_last_error_is_passed_on(proxy):
    await proxy.start(*[replying(503)] * 4, max_retries=2)
    response = await proxy.post(HELLO)
    assert (response.status, response.headers["x-cause"]) == (503, "own")
    assert [len(engine.calls) for engine in proxy.engines] == [1, 1, 1, 0]
    assert await proxy.outcomes() == {"failed": 1}


async def test_retries_add_little_load_to_a_pool_that_is_overloaded(proxy, monkeypatch):
    monkeypatch.setattr(judge, "RETRY_BURST", 5)
    await proxy.start(*[replying(503)] * 3)
    for _ in range(50):
        await proxy.post(HELLO)
    assert 50 + 5 < sum(len(engine.calls) for engine in proxy.engines) <= 50 + 5 + 10


@pytest.mark.parametrize("status", [400, 401, 404, 422, 501])
async def test_a_refusal_that_workers_agree_on_is_the_clients_answer(proxy, status):
    await proxy.start(*[replying(status, b"not even JSON")] * 2)
    for _ in range(5):
        response = await proxy.post(STREAM)
        assert (response.status, response.data) == (status, b"not even JSON")
    assert [worker.state for worker in proxy.fleet.workers.values()] == ["ready"] * 2
    assert await proxy.outcomes() == {"client_error": 5}


async def test_a_refusal_inside_a_stream_becomes_the_status(proxy):
    error = {"error": {"message": "no such rank", "code": 400}}
    await proxy.start(writing(STREAM_HEAD + chunk(event(error) + DONE) + chunk(b"")))
    response = await proxy.post(STREAM)
    assert (response.status, json.loads(response.data)) == (400, error)
    assert await proxy.outcomes() == {"client_error": 1}


async def test_a_worker_that_keeps_failing_is_left_out(proxy):
    await proxy.start(replying(500), answer)
    assert [(await proxy.post(HELLO)).status for _ in range(10)] == [200] * 10
    assert len(proxy.engines[0].calls) == 3


async def test_an_idle_connection_that_the_engine_closes_costs_nothing(proxy):
    async def closes_when_reused(call):
        await (writing(b"") if call.earlier_on_connection else answer)(call)

    await proxy.start(closes_when_reused, max_retries=0)
    assert [(await proxy.post(HELLO)).status for _ in range(5)] == [200] * 5
    assert await proxy.outcomes() == {"ok": 5}


BREAKS = {
    "between events": b"",
    "within an event": chunk(chat_event("lost")[:-9]),
    "within a chunk": chunk(chat_event("lost"))[:-12],
    "with bad framing": b"zz\r\n",
    "with a clean end of the body": chunk(b""),
    "with the engine's error": chunk(ENGINE_ERROR + DONE) + chunk(b""),
}


@pytest.mark.parametrize("where", BREAKS)
async def test_a_broken_stream_raises_in_the_openai_client_and_repeats_nothing(proxy, where):
    await proxy.start(hanging(chat_event("one")), answer)
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="k", timeout=60) as client:
        stream = aiter(await client.chat.completions.create(**STREAM))
        assert (await anext(stream)).choices[0].delta.content == "one"
        await writing(BREAKS[where])(proxy.engines[0].calls[0])
        with pytest.raises(openai.APIError, match=r"The engine|EngineCore"):
            await anext(stream)
    assert proxy.engines[1].calls == []
    assert await proxy.outcomes() == {"failed": 1}


@pytest.mark.parametrize("ending", [chunk(DONE), chunk(b"data: [DONE]\n") + chunk(b"")])
async def test_a_stream_with_its_end_marker_is_whole_however_it_closes(proxy, ending):
    await proxy.start(writing(STREAM_HEAD + chunk(chat_event("a")) + ending))
    assert (await proxy.post(STREAM)).data == chat_event("a") + DONE
    assert await proxy.outcomes() == {"ok": 1}


async def test_a_large_reply_that_breaks_never_looks_whole(proxy):
    head = b"HTTP/1.1 200 OK\r\ncontent-length: 9000000\r\n\r\n"
    await proxy.start(writing(head + b"x" * 3_000_000), answer)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(HELLO)
    assert await proxy.outcomes() == {"failed": 1}


@pytest.mark.parametrize(
    ("body", "setting"), [(STREAM, "first_token_timeout_seconds"), (HELLO, "reply_timeout_seconds")]
)
async def test_an_engine_that_never_answers_times_out(proxy, body, setting):
    await proxy.start(hanging(), **{setting: 0.05})
    response = await proxy.post(body)
    assert (response.status, json.loads(response.data)["error"]["code"]) == (504, "engine_timeout")
    await until(lambda: proxy.engines[0].calls[0].closed_by_router, "the engine to be hung up on")


async def test_a_stream_that_stalls_times_out(proxy):
    await proxy.start(hanging(chat_event("a")), idle_timeout_seconds=0.05)
    assert b'"code":"engine_timeout"' in (await proxy.post(STREAM)).data


async def test_requests_leave_a_frozen_worker_once_it_is_known_to_be_down(proxy, monkeypatch):
    monkeypatch.setattr(exchange, "DOWN_GRACE_SECONDS", 0.1)

    async def freezes(call):
        await (hanging(chat_event("a")) if call.json.get("stream") else hanging())(call)

    await proxy.start(freezes, answer)
    requests = asyncio.gather(proxy.post(HELLO), proxy.post(STREAM))
    await until(lambda: len(proxy.engines[0].calls) == 2, "both requests to arrive")
    proxy.report("w0", state="unhealthy")
    waiting, streaming = await requests
    assert (waiting.status, waiting.headers["x-kvroute-worker"]) == (200, "w1")
    assert b"stopped answering" in streaming.data


async def test_a_worker_that_misses_health_checks_but_still_sends_keeps_its_requests(proxy):
    await proxy.start(hanging(), answer)
    requests = asyncio.gather(proxy.post(HELLO), proxy.post(STREAM))
    await until(lambda: len(proxy.engines[0].calls) == 2, "both requests to arrive")
    proxy.report("w0", state="unhealthy")
    await until(lambda: proxy.fleet.workers["w0"].is_down, "the worker to be down")
    engines = proxy.server._upstreams
    for minutes in range(3):
        for relay in engines.open:
            relay.is_flowing = relay.call.route.is_streaming
        engines.check(time.monotonic() + 60 * minutes)
    for call in proxy.engines[0].calls:
        await answer(call)
    assert [response.headers["x-kvroute-worker"] for response in await requests] == ["w0", "w0"]


@pytest.mark.parametrize(
    ("body", "events"), [(HELLO, ()), (STREAM, ()), (STREAM, (chat_event("a"),))]
)
async def test_a_client_that_leaves_closes_the_engines_connection(proxy, body, events):
    await proxy.start(hanging(*events), answer)
    _, writer = await proxy.connect()
    writer.write(raw_post(body))
    (call,) = await until(lambda: proxy.engines[0].calls, "the request to arrive")
    writer.close()
    await until(lambda: call.closed_by_router, "the engine to be hung up on")
    assert await proxy.outcomes() == {"cancelled": 1}
    assert proxy.engines[1].calls == []


async def test_a_client_that_leaves_at_the_end_marker_was_served(proxy):
    await proxy.start(hanging(chat_event("a"), DONE))
    async with proxy.http.post(CHAT, json=STREAM) as response:
        await response.content.readuntil(DONE)
    assert await proxy.outcomes() == {"ok": 1}


async def test_clients_that_leave_the_queue_leave_nothing_behind(proxy):
    await proxy.start(routing=RoutingSettings(wake_seconds=60))
    writers = [(await proxy.connect())[1] for _ in range(100)]
    for writer in writers:
        writer.write(raw_post(HELLO))
    await until(lambda: len(proxy.core.queue) == 100, "the requests to be held")
    for writer in writers:
        writer.close()
    assert await proxy.outcomes() == {"cancelled": 100}


async def test_a_client_that_stops_reading_is_dropped_and_the_worker_not_blamed(proxy):
    async def floods(call):
        call.begin()
        while True:
            call.send(chat_event("x" * 60_000))
            await call.writer.drain()

    await proxy.start(floods, idle_timeout_seconds=2)
    async with proxy.http.post(CHAT, json=STREAM):
        assert await proxy.outcomes() == {"cancelled": 1}


async def test_closing_refuses_new_connections_and_finishes_open_requests(proxy):
    async def held(call):
        call.begin(chat_event("a"))

    await proxy.start(held, drain_seconds=60)
    idle, _ = await proxy.connect()
    uploading_reader, uploading = await proxy.connect()
    uploading.write(raw_post(STREAM, headers=b"")[:-5])
    async with proxy.http.post(CHAT, json=STREAM) as response:
        closing = asyncio.create_task(proxy.server.close())
        assert await asyncio.wait_for(idle.read(), 30) == b""
        with pytest.raises(ConnectionRefusedError):
            await proxy.connect()
        uploading.write(raw_post(STREAM)[-5:])
        await until(lambda: len(proxy.engines[0].calls) == 2, "the upload to finish")
        for call in proxy.engines[0].calls:
            call.end(DONE)
        assert await response.read() == chat_event("a") + DONE
    late = await asyncio.wait_for(uploading_reader.read(), 30)
    assert b"connection: close" in late
    assert DONE in late
    await asyncio.wait_for(closing, 30)


async def test_a_connection_promised_keep_alive_takes_one_more_request_while_closing(proxy):
    async def held(call):
        call.begin(chat_event("a"))

    await proxy.start(held, drain_seconds=60)
    reader, writer = await proxy.connect()
    writer.write(raw_post(STREAM, headers=b""))
    assert b"connection: close" not in await reader.readuntil(chat_event("a"))
    closing = asyncio.create_task(proxy.server.close())
    await until(lambda: proxy.server._listener is None, "the drain to begin")
    proxy.engines[0].calls[0].end(DONE)
    await reader.readuntil(b"0\r\n\r\n")
    writer.write(raw_post(STREAM, headers=b""))
    assert b"connection: close" in await reader.readuntil(chat_event("a"))
    proxy.engines[0].calls[1].end(DONE)
    await asyncio.wait_for(closing, 30)


@pytest.mark.parametrize("linger_seconds", [0, 600])
async def test_an_idle_connection_stays_open_in_the_drain_for_the_linger(
    proxy, monkeypatch, linger_seconds
):
    monkeypatch.setattr(server, "_REUSE_SECONDS", 0)
    await proxy.start(answer, drain_seconds=600)
    reader, writer = await proxy.connect()
    writer.write(raw_post(STREAM, headers=b""))
    await asyncio.wait_for(reader.readuntil(b"\r\n0\r\n\r\n"), 30)
    unused, _ = await proxy.connect()
    await until(lambda: len(proxy.server._listener.clients) == 2, "the connection to be accepted")
    proxy.server.end_keep_alive(linger_seconds)
    closing = asyncio.create_task(proxy.server.close())
    # By the time that this one is closed, the drain has looked at the other too.
    assert await asyncio.wait_for(unused.read(), 30) == b""
    if linger_seconds:
        writer.write(raw_post(STREAM, headers=b""))
    rest = await asyncio.wait_for(reader.read(), 30)
    assert (b"connection: close" in rest and DONE in rest) if linger_seconds else rest == b""
    await asyncio.wait_for(closing, 30)


async def test_a_held_request_that_outlasts_the_drain_is_told_so(proxy):
    await proxy.start(routing=RoutingSettings(wake_seconds=600), drain_seconds=0)
    request = asyncio.create_task(proxy.post(HELLO))
    await until(lambda: proxy.core.queue, "the request to be held")
    await proxy.server.close()
    response = await request
    assert (response.status, json.loads(response.data)["error"]["code"]) == (503, "shutting_down")
    assert sum((await proxy.outcomes()).values()) == 1


async def test_a_stream_that_outlasts_the_drain_is_told_so(proxy):
    await proxy.start(hanging(chat_event("a")), drain_seconds=0)
    async with proxy.http.post(CHAT, json=STREAM) as response:
        await proxy.server.close()
        assert b'"code":"shutting_down"' in await response.read()
    assert await proxy.outcomes() == {"failed": 1}
