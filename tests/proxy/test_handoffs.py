"""Prefill on one worker and decode on another, in each engine's dialect."""

import pytest

from kvroute_router.routing.settings import RoutingSettings
from support.proxied import HELLO, STREAM, raw_post
from support.scripted import DONE, answer, chat_event
from support.waiting import until

ENGINES = ["vllm", "sglang", "trtllm"]
VLLM_TRANSFER = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "future": {"x": None}}
TRTLLM_TRANSFER = {"request_type": "context_only", "ctx_request_id": 2**62 + 1, "future": "x"}
PREFILLED = {
    "kv_transfer_params": VLLM_TRANSFER,
    "choices": [{"finish_reason": "length", "disaggregated_params": TRTLLM_TRANSFER}],
    "prompt_token_ids": [7, 8],
}


def replying(body, status=200):
    async def script(call):
        call.reply(body, status)

    return script


async def hangs(call):
    await call.hang()


async def dies(call):
    call.die()


async def pools(proxy, engine, prefill, decode, local_prefill_tokens=0, **traits):
    await proxy.start(routing=RoutingSettings(local_prefill_tokens=local_prefill_tokens))
    return (
        *[await proxy.add(script, engine=engine, role="prefill", **traits) for script in prefill],
        *[await proxy.add(script, engine=engine, role="decode") for script in decode],
    )


async def test_vllm_prefills_one_token_and_decodes_with_what_was_handed_over(proxy):
    prefill, decode = await pools(proxy, "vllm", [replying(PREFILLED)], [answer])
    ids = {"prompt_token_ids": [1, 2]}
    limits = {"max_completion_tokens": 9, "min_tokens": 5, "kv_transfer_params": ids}
    body = {**STREAM, **limits, "stream_options": {"include_usage": True}}
    response = await proxy.post(body)
    assert prefill.calls[0].json == {
        **HELLO,
        "stream": False,
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "kv_transfer_params": {**ids, "do_remote_decode": True, "do_remote_prefill": False},
    }
    assert decode.calls[0].json == {**body, "kv_transfer_params": {**ids, **VLLM_TRANSFER}}
    assert (response.headers["x-kvroute-worker"], response.data[-len(DONE) :]) == ("w1", DONE)
    assert await proxy.outcomes() == {"ok": 1}
    assert proxy.metric("prefill_handoffs_total", outcome="ok") == 1
    assert proxy.metric("kv_transfer_seconds_count") == 1


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", STREAM, "prompt_token_ids"),
        ("/v1/completions", {"prompt": "a b"}, "prompt"),
    ],
)
async def test_trtllm_generates_from_the_context_workers_tokens(proxy, path, body, field):
    prefill, decode = await pools(proxy, "trtllm", [replying(PREFILLED)], [answer])
    await proxy.post(body, path)
    context = prefill.calls[0].json
    assert context.pop("disaggregated_params")["request_type"] == "context_only"
    assert context == {**{k: v for k, v in body.items() if k != "stream_options"}, "stream": False}
    transfer = {**TRTLLM_TRANSFER, "request_type": "generation_only"}
    assert decode.calls[0].json == {**body, "disaggregated_params": transfer, field: [7, 8]}


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
async def test_when_nothing_is_handed_over_the_decode_worker_does_it_all(proxy, engine):
    stopped = replying({"choices": [{"finish_reason": "stop"}], "kv_transfer_params": None})
    _, decode = await pools(proxy, engine, [stopped], [answer])
    assert (await proxy.post(STREAM)).data.endswith(DONE)
    assert decode.calls[0].json == STREAM


async def test_sglang_gets_both_calls_at_once_in_one_room(proxy):
    async def waits_for_decode(call):
        await until(lambda: decode.calls, "the decode side to join")
        call.reply({})

    async def waits_for_prefill(call):
        await until(lambda: proxy.metric("prefill_handoffs_total", outcome="ok"), "the prefill")
        await answer(call)

    prefill, decode = await pools(
        proxy, "sglang", [waits_for_decode], [waits_for_prefill], ranks=3, bootstrap_port=9001
    )
    assert (await proxy.post(STREAM)).data.endswith(DONE)
    room = prefill.calls[0].json["bootstrap_room"]
    assert room % 3 == int(prefill.calls[0].headers["x-data-parallel-rank"])
    assert decode.calls[0].json == {
        **STREAM,
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": 9001,
        "bootstrap_room": room,
        "disagg_prefill_dp_rank": room % 3,
    }
    assert await proxy.outcomes() == {"ok": 1}


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
@pytest.mark.parametrize("failure", [dies, replying({}, 500), replying(b"not JSON")])
async def test_a_failing_prefill_pool_is_done_without(proxy, engine, failure):
    *_, decode = await pools(proxy, engine, [failure] * 3, [answer])
    assert (await proxy.post(STREAM)).data.endswith(DONE)
    assert [call.json for call in decode.calls] == [STREAM]
    assert await proxy.outcomes() == {"ok": 1}


async def test_a_failed_transfer_is_retried_without_one_and_blames_nobody(proxy):
    async def cannot_fetch(call):
        await (replying({}, 500) if "kv_transfer_params" in call.json else answer)(call)

    await pools(proxy, "vllm", [replying(PREFILLED)], [cannot_fetch])
    assert [(await proxy.post(HELLO)).status for _ in range(4)] == [200] * 4
    assert proxy.metric("ejections_total") == 0


async def test_an_sglang_prefill_failure_ends_the_decode_side_and_is_retried(proxy):
    async def dies_when_joined(call):
        await until(lambda: decode.calls, "the decode side to join")
        call.die()

    async def hangs_once(call):
        await (hangs if len(decode.calls) == 1 else answer)(call)

    *_, decode = await pools(proxy, "sglang", [dies_when_joined, replying({})], [hangs_once])
    assert (await proxy.post(STREAM)).data.endswith(DONE)
    await until(lambda: decode.calls[0].closed_by_router, "the first decode call to be closed")
    assert decode.calls[0].json["bootstrap_room"] != decode.calls[1].json["bootstrap_room"]
    assert await proxy.outcomes() == {"ok": 1}


async def test_an_sglang_decode_failure_ends_the_prefill_side(proxy):
    async def dies_when_joined(call):
        await until(lambda: prefill.calls, "the prefill side to start")
        call.die()

    prefill, _ = await pools(proxy, "sglang", [hangs], [dies_when_joined])
    assert (await proxy.post(STREAM)).status == 502
    await until(lambda: prefill.calls[0].closed_by_router, "the prefill call to be closed")
    assert await proxy.outcomes() == {"failed": 1}


async def test_an_sglang_stream_outlives_its_prefill_worker(proxy):
    async def begins(call):
        call.begin(chat_event("a"))

    prefill, decode = await pools(proxy, "sglang", [hangs], [begins])
    async with proxy.http.post("/v1/chat/completions", json=STREAM) as response:
        await until(lambda: prefill.calls, "the prefill side to start")
        await prefill.close()
        await until(lambda: proxy.core.in_flight.open_leases == 1, "the prefill lease to end")
        decode.calls[0].end(DONE)
        assert await response.read() == chat_event("a") + DONE


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_refusal_by_the_prefill_side_is_the_clients_answer(proxy, engine):
    await pools(proxy, engine, [replying(b"too long", 400)], [replying(b"too long", 400)])
    response = await proxy.post(HELLO)
    assert (response.status, response.data) == (400, b"too long")
    assert await proxy.outcomes() == {"client_error": 1}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_a_client_that_leaves_ends_both_phases(proxy, engine, stage):
    first = hangs if stage == "prefill" else replying(PREFILLED)
    prefill, decode = await pools(proxy, engine, [first], [hangs])
    _, writer = await proxy.connect()
    writer.write(raw_post(STREAM))
    await until(lambda: (prefill if stage == "prefill" else decode).calls, f"the {stage} call")
    writer.close()
    assert await proxy.outcomes() == {"cancelled": 1}
    hanging = decode.calls + (prefill.calls if stage == "prefill" else [])
    await until(lambda: all(call.closed_by_router for call in hanging), "every call to be closed")


@pytest.mark.parametrize(
    ("fields", "local_prefill_tokens"), [({}, 512), ({"n": 2}, 0), ({"prompt_logprobs": 0}, 0)]
)
async def test_requests_that_gain_nothing_skip_the_prefill_pool(
    proxy, fields, local_prefill_tokens
):
    prefill, decode = await pools(proxy, "vllm", [hangs], [answer], local_prefill_tokens)
    await proxy.post({**HELLO, **fields})
    assert (prefill.calls, decode.calls[0].json) == ([], {**HELLO, **fields})


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"remote_host": "localhost"}},
        {"kv_transfer_params": {"prompt_token_ids": [1], "do_remote_decode": True}},
        {"kv_transfer_params": "text"},
        {"vllm_xargs": {"kv_transfer_params": {"prompt_token_ids": [1]}}},
        {"bootstrap_host": "localhost"},
        {"bootstrap_room": 0},
        {"disaggregated_params": {"request_type": "generation_only"}},
    ],
)
async def test_a_clients_own_transfer_parameters_are_refused(proxy, fields):
    await proxy.start(answer)
    response = await proxy.post({**HELLO, **fields})
    assert (response.status, proxy.engines[0].calls) == (400, [])
    assert b"transfer_parameters_refused" in response.data
