"""What a client sees before the first output, and when a stream breaks, on each API."""

import asyncio
import json

import openai
import pytest

from kvroute_router.requests import sse
from kvroute_router.routing.settings import RoutingSettings
from support.proxied import CHAT, STREAM, raw_post
from support.scripted import DONE, chat_event, event
from support.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODY = {**STREAM, "input": "hello", "max_tokens": 5}
PING = b'event: ping\ndata: {"type":"ping"}\n\n'
LIFE = {CHAT: b": waiting\n\n", MESSAGES: PING, RESPONSES: PING}


def named(kind, **fields):
    return event({"type": kind, **fields}, kind)


def stream_of(path, id):
    """Its opening, its first output and its end."""
    if path == CHAT:
        return chat_event("", role="assistant", id=id), chat_event("Hi", id=id), DONE
    if path == MESSAGES:
        opening = named("message_start", message={"id": id}) + named("content_block_start")
        return opening, named("content_block_delta"), named("message_stop")
    response = {"id": id, "output": []}
    place = {"output_index": 0, "content_index": 0, "item_id": "i", "sequence_number": 3}
    opening = (
        named("response.created", response=response)
        + named(
            "response.output_item.added",
            item={"type": "message", "id": "i", "content": []},
            **place,
        )
        + named("response.content_part.added", part={"type": "output_text", "text": ""}, **place)
    )
    output = named("response.output_text.delta", delta="Hi", logprobs=[], **place)
    response["output"] = [{"type": "message", "id": "i", "status": "completed", "content": []}]
    return opening, output, named("response.completed", response=response, sequence_number=4)


def sending(*events, then="end"):
    async def script(call):
        call.begin(*events)
        await call.hang() if then == "hang" else getattr(call, then)()

    return script


def events(data):
    return [json.loads(payload) for payload in sse.payloads(data)]


@pytest.mark.parametrize("path", LIFE)
@pytest.mark.parametrize("failure", ["dies", "error event", "end marker"])
async def test_a_retry_after_the_opening_events_is_invisible(proxy, path, failure):
    opening, whole = stream_of(path, "resp_lost")[0], b"".join(stream_of(path, "resp_kept"))
    last = {"error event": named("error", error={"message": "x"}), "end marker": DONE}
    first = sending(opening, last[failure]) if failure in last else sending(opening, then="die")
    await proxy.start(first, sending(whole))
    response = await proxy.post(BODY, path)
    assert (response.headers["x-kvroute-worker"], response.data) == ("w1", whole)


@pytest.mark.parametrize("path", LIFE)
async def test_a_stream_shows_life_in_the_queue_in_prefill_and_between_tokens(proxy, path):
    await proxy.start(routing=RoutingSettings(wake_seconds=60), keep_alive_seconds=0.01)
    opening, output, end = stream_of(path, "resp_kept")
    async with proxy.http.post(path, json=BODY) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        data = await response.content.readuntil(LIFE[path])
        lost = await proxy.add(sending(stream_of(path, "resp_lost")[0], then="hang"))
        await until(lambda: lost.calls, "the first attempt")
        data += response.content.read_nowait() + await response.content.readuntil(LIFE[path])
        kept = await proxy.add(sending(opening, output, then="hang"))
        lost.calls[0].die()
        data += await response.content.readuntil(output)
        data += await response.content.readuntil(LIFE[path])
        kept.calls[0].end(end)
        data += await response.read()
    assert data.replace(LIFE[path], b"") == opening + output + end
    assert await proxy.outcomes() == {"ok": 1}


async def test_openais_stream_helper_survives_a_wait_for_a_response(proxy):
    await proxy.start(routing=RoutingSettings(wake_seconds=60), keep_alive_seconds=0.01)
    async with (
        openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="k", timeout=60) as client,
        client.responses.stream(model="m", input="hello") as stream,
    ):
        await proxy.add(sending(*stream_of(RESPONSES, "resp_1")))
        assert (await stream.get_final_response()).id == "resp_1"


@pytest.mark.parametrize("path", LIFE)
async def test_a_refusal_that_comes_early_has_a_status_and_a_time_to_wait(proxy, path):
    await proxy.start(routing=RoutingSettings(wake_seconds=0.05))
    response = await proxy.post(BODY, path)
    assert (response.status, response.headers["retry-after"]) == (503, "10")
    body = json.loads(response.data)
    expected = ("error", "overloaded_error") if path == MESSAGES else (None, "server_error")
    assert (body.get("type"), body["error"]["type"]) == expected


async def test_a_refusal_that_comes_late_is_an_event_that_clients_try_again_after(proxy):
    await proxy.start(routing=RoutingSettings(wake_seconds=1), keep_alive_seconds=0.01)
    answers = await asyncio.gather(*(proxy.post(BODY, path) for path in LIFE))
    chat, messages, responses = (events(answer.data)[-1] for answer in answers)
    assert chat["error"]["code"] == "no_worker_available"
    assert messages["error"]["type"] == "overloaded_error"
    assert responses["response"]["error"]["message"].endswith("try again in 10s.")
    assert await proxy.outcomes() == {"failed": 3}


async def test_a_full_engines_refusal_in_a_stream_has_a_status_and_a_time_to_wait(proxy):
    await proxy.start(sending(event({"error": {"message": "The queue is full.", "code": 503}})))
    response = await proxy.post(BODY, MESSAGES)
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert json.loads(response.data)["error"]["message"] == "The queue is full."


@pytest.mark.parametrize("says_why", [False, True])
async def test_a_responses_stream_that_breaks_ends_with_response_failed(proxy, says_why):
    sent = stream_of(RESPONSES, "resp_1")[:2]
    error = named("error", error={"message": "The engine is out of memory."})
    await proxy.start(sending(*sent, error) if says_why else sending(*sent, then="die"))
    *_, raising, failed = events((await proxy.post(BODY, RESPONSES)).data)
    assert (failed["type"], failed["sequence_number"]) == ("response.failed", 5)
    assert failed["response"]["id"] == "resp_1"
    assert failed["response"]["error"]["message"] == raising["error"]["message"]
    assert await proxy.outcomes() == {"failed": 1}


async def test_a_messages_stream_that_breaks_ends_with_its_own_error_event(proxy):
    await proxy.start(sending(*stream_of(MESSAGES, "m")[:2], then="die"))
    data = (await proxy.post(BODY, MESSAGES)).data
    assert b"event: error\n" in data
    assert events(data)[-1]["error"]["type"] == "api_error"


async def test_a_waiting_stream_that_outlasts_the_drain_is_told_so(proxy):
    await proxy.start(routing=RoutingSettings(wake_seconds=600), keep_alive_seconds=0.01)
    reader, writer = await proxy.connect()
    writer.write(raw_post(STREAM))
    await reader.readuntil(LIFE[CHAT])
    await proxy.server.close()
    assert b'"code":"shutting_down"' in await reader.readuntil(b"0\r\n\r\n")
