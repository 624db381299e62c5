"""What reaches the engine and what comes back, when nothing goes wrong."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from kvroute_router.prompts import PromptEncoder
from kvroute_router.routing.routed import RoutedRequest
from support.proxied import CHAT, HELLO, STREAM, raw_post
from support.scripted import DONE, STREAM_HEAD, answer, chat_event, chunk, event
from support.waiting import until

CAPTURES = sorted((Path(__file__).parents[1] / "data/vllm-set-a/sse").iterdir())
ODD_BODY = (
    b'{ "model":"m", "seed": 18446744073709551615, "stop":null, "t":1.10,\n'
    b'"messages":[{"role":"user","content":"\\u00e9 \xc3\xa9"}],'
    b'"schema":{"z": 1e2, "a": {"x":[null]}} }'
)


@pytest.fixture
def usages(monkeypatch):
    """What was reported: prompt, cached and output tokens."""
    seen, usage = [], RoutedRequest.usage
    monkeypatch.setattr(RoutedRequest, "usage", lambda *n: (seen.append(n[2:]), usage(*n)))
    return seen


def replaying(*events):
    async def script(call):
        call.begin()
        for data in events:
            call.send(data)
            await asyncio.sleep(0.001)
        call.end()

    return script


async def test_the_engine_gets_the_clients_bytes_and_end_to_end_headers(proxy):
    await proxy.start(answer)
    headers = {
        "Authorization": "Bearer mine",
        "X-Custom": "kept",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        "X-Request-Id": "request-7",
        "Connection": "keep-alive, X-Hop",
        "X-Hop": "dropped",
        "X-Data-Parallel-Rank": "3",
        "x-kvroute-priority": "5",
    }
    response = await proxy.post(ODD_BODY, CHAT + "?api-version=a%20b", headers=headers)
    (call,) = proxy.engines[0].calls
    assert (call.target, call.body) == (CHAT + "?api-version=a%20b", ODD_BODY)
    assert [call.headers.getall(name, None) for name in headers] == [
        *([value] for value in list(headers.values())[:4]),
        *[None] * 4,
    ]
    assert "accept-encoding" not in call.headers
    assert response.headers["x-request-id"] == "request-7"


async def test_the_client_gets_the_engines_bytes_and_headers_and_the_workers_name(proxy):
    async def script(call):
        call.reply(b'{"b": 1.0,  "a":null}', headers=b"x-a: 1\r\nx-a: 2\r\nkeep-alive: 5\r\n")

    await proxy.start()
    await proxy.add(script, worker="pod\r\nx-forged: é")
    response = await proxy.post(HELLO, headers={"x-request-id": "not <plain>"})
    assert response.data == b'{"b": 1.0,  "a":null}'
    assert response.headers.getall("x-a") == ["1", "2"]
    assert "keep-alive" not in response.headers
    assert response.headers["x-kvroute-worker"] == "pod%0D%0Ax-forged:%20%C3%A9"
    assert response.headers["x-request-id"].isalnum()
    assert proxy.engines[0].calls[0].headers["x-request-id"] == response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("engine", "header", "added"),
    [
        ("vllm", "0", b""),
        ("sglang", "0", b',"routed_dp_rank":0,"data_parallel_rank":0'),
        ("trtllm", None, b""),
    ],
)
async def test_a_request_is_pinned_to_its_rank_in_the_engines_dialect(proxy, engine, header, added):
    await proxy.start()
    worker = await proxy.add(engine=engine, ranks=2)
    await proxy.post(b'{"prompt":"a","x":{"z": 1e2, "a":1.10}}', "/v1/completions")
    assert worker.calls[0].headers.get("x-data-parallel-rank") == header
    assert worker.calls[0].body == b'{"prompt":"a","x":{"z": 1e2, "a":1.10}%b}' % added


@pytest.mark.parametrize(
    ("naming", "added"),
    [
        ({"model": "a"}, {"lora_path": "a"}),
        ({"model": "m:a"}, {}),
        ({"lora_path": "a"}, {}),
        ({"lora_path": ["a", None]}, {}),
    ],
)
async def test_an_sglang_adapter_is_found_however_it_is_named(proxy, naming, added):
    await proxy.start()
    await proxy.add(engine="sglang")
    holder = await proxy.add(engine="sglang", adapters=("a",))
    await proxy.post({**HELLO, **naming})
    assert holder.calls[0].json == {**HELLO, **naming, **added}


@pytest.mark.parametrize(
    "naming", [{"model": "m:other"}, {"model": "other:a"}, {"model": "other", "lora_path": "a"}]
)
async def test_an_unknown_sglang_base_or_adapter_is_not_found(proxy, naming):
    await proxy.start()
    await proxy.add(engine="sglang", adapters=("a",))
    assert (await proxy.post({**HELLO, **naming})).status == 404


async def test_full_report_mode_never_reaches_an_engine(proxy):
    await proxy.start(answer)
    await proxy.post({**HELLO, "vllm_xargs": {"kv_cache_report_mode": "full", "other": 1}})
    assert proxy.engines[0].calls[0].json == {**HELLO, "vllm_xargs": {"other": 1}}


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.stem)
@pytest.mark.parametrize("piece_bytes", [97, None])
async def test_real_streams_pass_unchanged_and_are_counted(proxy, usages, capture, piece_bytes):
    stream = capture.read_bytes()
    events = [data + b"\n\n" for data in stream.split(b"\n\n")[:-1]]
    pieces = piece_bytes and [stream[i : i + 97] for i in range(0, len(stream), 97)]
    await proxy.start(replaying(*(pieces or events)))
    assert (await proxy.post(STREAM)).data == stream
    assert await proxy.outcomes() == {"ok": 1}
    usage = json.loads(events[-2][6:]).get("usage")
    if usage:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert usages == [(usage["prompt_tokens"], cached, usage["completion_tokens"])]
    elif "n2" not in capture.name:
        assert usages == [(None, None, 5)]
    assert proxy.metric("ttft_seconds_count") == 1


RESPONSE_USAGE = {
    "input_tokens": 9,
    "output_tokens": 2,
    "input_tokens_details": {"cached_tokens": 8},
}
MESSAGE_USAGE = {"input_tokens": 1, "cache_read_input_tokens": 8, "output_tokens": 0}
OTHER_APIS = {
    "/v1/responses": (
        event({"type": "response.created", "response": {"id": "resp_1"}}, "response.created"),
        event({"type": "response.output_text.delta", "delta": "a"}),
        event({"type": "response.completed", "response": {"usage": RESPONSE_USAGE}}),
    ),
    "/v1/messages": (
        event({"type": "message_start", "message": {"usage": MESSAGE_USAGE}}, "message_start"),
        event({"type": "content_block_delta", "delta": {"text": "a"}}),
        event({"type": "message_delta", "usage": {"output_tokens": 2}}),
        event({"type": "message_stop"}),
    ),
}


@pytest.mark.parametrize("path", OTHER_APIS)
async def test_usage_and_first_token_are_read_in_the_other_apis(proxy, usages, path):
    await proxy.start(replaying(*OTHER_APIS[path]))
    response = await proxy.post({**STREAM, "input": "hello"}, path)
    assert response.data == b"".join(OTHER_APIS[path])
    assert await proxy.outcomes() == {"ok": 1}
    assert (usages, proxy.metric("ttft_seconds_count")) == ([(9, 8, 2)], 1)


async def test_a_role_is_no_first_token_and_an_empty_output_no_length(proxy):
    await proxy.start(replaying(chat_event("", role="assistant"), chat_event("", "stop"), DONE))
    await proxy.post(STREAM)
    assert await proxy.outcomes() == {"ok": 1}
    assert proxy.metric("ttft_seconds_count") == proxy.metric("output_tokens_count") == 0


async def test_inter_token_latency_is_sampled_as_blocks_fill(proxy):
    await proxy.start(replaying(*[chat_event("a")] * 64, DONE))
    await proxy.post(STREAM)
    await proxy.outcomes()
    assert proxy.metric("output_tokens_sum") == 64
    assert 1 <= proxy.metric("inter_token_seconds_count") <= 5


@pytest.mark.parametrize(
    "reply",
    [
        STREAM_HEAD + chunk(b"%b") + b"0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n%b",
        b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n%b",
    ],
    ids=["chunked", "sized", "until close"],
)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
async def test_streams_may_be_framed_in_any_way(proxy, reply, line_end):
    stream = (b": ping\n\n" + chat_event("a") + DONE).replace(b"\n", line_end)

    async def script(call):
        sized = reply.replace(b"%d", b"%d" % len(stream))
        call.write(sized.replace(chunk(b"%b"), chunk(stream)).replace(b"%b", stream))
        call.die()

    await proxy.start(script)
    assert (await proxy.post(STREAM)).data == stream
    assert await proxy.outcomes() == {"ok": 1}


async def test_a_reply_too_large_to_hold_is_relayed(proxy):
    body = json.dumps({"data": ["x" * 100] * 50_000}).encode()

    async def script(call):
        call.reply(body)

    await proxy.start(script)
    for _ in range(2):
        assert (await proxy.post({"input": "a"}, "/v1/embeddings")).data == body
    assert await proxy.outcomes() == {"ok": 2}


async def test_an_http_1_0_client_gets_a_stream_without_chunks(proxy):
    await proxy.start(replaying(chat_event("a"), DONE))
    reply = await proxy.exchange(raw_post(STREAM, headers=b"", version=b"1.0"))
    assert reply.split(b"\r\n\r\n")[1] == chat_event("a") + DONE


async def test_pipelined_chunked_expecting_and_upgrading_clients_are_served(proxy):
    await proxy.start(answer)
    upgrade = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    reply = await proxy.exchange(raw_post(STREAM, headers=b"") + raw_post(HELLO))
    assert reply.count(b"HTTP/1.1 200 OK") == 2
    assert (await proxy.post(HELLO, headers=upgrade)).status == 200
    assert (await proxy.post(HELLO, chunked=True, expect100=True)).status == 200
    assert (await proxy.post(b"\xef\xbb\xbf" + json.dumps(HELLO).encode())).status == 200
    assert [call.json for call in proxy.engines[0].calls] == [STREAM, *[HELLO] * 4]
    assert proxy.engines[0].connections == 1


async def test_a_silent_stream_still_gets_its_head(proxy):
    async def script(call):
        call.begin()
        await call.hang()

    await proxy.start(script)
    async with proxy.http.post(CHAT, json=STREAM) as response:
        assert (response.status, response.headers["x-kvroute-worker"]) == (200, "w0")
    assert await proxy.outcomes() == {"cancelled": 1}


async def test_a_slow_client_holds_the_engine_back_and_loses_nothing(proxy):
    token, written = chat_event("x" * 60_000), 0

    async def script(call):
        nonlocal written
        call.begin()
        for _ in range(1000):
            call.send(token)
            await call.writer.drain()
            written += 1
        call.end(DONE)

    await proxy.start(script)
    async with proxy.http.post(CHAT, json=STREAM) as response:
        (client,) = proxy.server._listener.clients
        await until(lambda: client.source and not client.source.is_reading(), "the relay to pause")
        assert written < 1000
        assert client.socket.get_write_buffer_size() < 1 << 20
        assert await response.read() == token * 1000 + DONE


async def test_models_are_listed_with_the_base_model_first(proxy):
    await proxy.start()
    await proxy.add(adapters=("org/lora",), max_model_len=4096)
    await proxy.add(max_model_len=2048)
    listed = (await (await proxy.http.get("/v1/models")).json())["data"]
    assert [(m["id"], m["max_model_len"]) for m in listed] == [("m", 2048), ("org/lora", 4096)]
    assert await (await proxy.http.get("/v1/models/org%2Flora")).json() == listed[1]
    assert (await proxy.http.get("/v1/models/other")).status == 404


@pytest.mark.parametrize("stream", [False, True])
async def test_requests_about_a_stored_response_go_to_its_holder(proxy, stream):
    async def script(call):
        if stream and call.body:
            await replaying(*OTHER_APIS["/v1/responses"])(call)
        else:
            call.reply({"id": "resp_1"})

    await proxy.start(script, script, script, policy="round-robin")
    body = {"input": "hello", "stream": stream}
    answers = [
        await proxy.post(body, "/v1/responses"),
        await proxy.post({**body, "previous_response_id": "resp_1"}, "/v1/responses"),
        await proxy.http.get("/v1/responses/resp_1"),
        await proxy.http.post("/v1/responses/resp_1/cancel"),
    ]
    assert len({response.headers["x-kvroute-worker"] for response in answers}) == 1


async def test_optional_headers_reach_routing(proxy):
    await proxy.start(answer, answer, answer, policy="round-robin")
    session = {"x-session-id": "s", "x-kvroute-tenant": "t", "x-kvroute-expected-tokens": "9"}
    answers = [await proxy.post(HELLO, headers=session) for _ in range(3)]
    assert len({response.headers["x-kvroute-worker"] for response in answers}) == 1
    other = await proxy.post(HELLO, headers={**session, "x-kvroute-tenant": "u"})
    assert other.headers["x-kvroute-worker"] != answers[0].headers["x-kvroute-worker"]


async def test_others_are_served_while_a_long_prompt_is_being_tokenized(proxy, monkeypatch):
    await proxy.start(answer)
    started, may_finish, encode = threading.Event(), threading.Event(), PromptEncoder.encode

    def slow_encode(encoder, path, body, engine):
        if "prompt" in body:
            started.set()
            may_finish.wait(30)
        return encode(encoder, path, body, engine)

    monkeypatch.setattr(PromptEncoder, "encode", slow_encode)
    long = asyncio.create_task(proxy.post({"prompt": " word" * 30_000}, "/v1/completions"))
    await until(started.is_set, "tokenizing to start")
    assert (await proxy.post(STREAM)).data.endswith(DONE)
    assert len(proxy.engines[0].calls) == 1
    may_finish.set()
    assert (await long).status == 200


async def test_a_request_that_cannot_be_tokenized_is_served_and_counted(proxy):
    await proxy.start(answer)
    assert (await proxy.post({"model": "m", "messages": 7})).status == 200
    assert proxy.metric("fallbacks_total", reason="invalid_request") == 1
