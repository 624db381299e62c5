"""Prefill and decode mockers, with the test in the router's place."""

import asyncio

import pytest

from support.mockers import CHAT, COMPLETIONS, ENGINES, metric_values, streamed_text, user, words
from support.waiting import until

ASK = {"messages": user(words(100)), "max_tokens": 40}
# At this speed a transfer takes seconds, so a test can act while it is under way.
CRAWL = 0.001
in_every_dialect = pytest.mark.parametrize("engine", ENGINES)
with_two_calls = pytest.mark.parametrize("engine", ["vllm", "trtllm"])


async def start_pair(start, engine, decode_speedup=100, **config):
    prefill = await start(engine=engine, role="prefill", bootstrap_port=0, **config)
    return prefill, await start(engine=engine, role="decode", speedup=decode_speedup, **config)


def room(prefill, number=7):
    return {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": number,
    }


async def first_call(prefill, path=CHAT, ask=ASK):
    """The body for the second call."""
    if prefill.config.engine == "vllm":
        params = {"do_remote_decode": True}
        reply = await prefill.post(path, **ask | {"max_tokens": 1}, kv_transfer_params=params)
        return ask | {"kv_transfer_params": reply["kv_transfer_params"]}
    params = {"request_type": "context_only", "disagg_request_id": 5}
    reply = await prefill.post(path, **ask, disaggregated_params=params)
    params = reply["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    ids = {"prompt_token_ids" if path == CHAT else "prompt": reply["prompt_token_ids"]}
    return ask | ids | {"disaggregated_params": params}


async def begin(prefill, path=CHAT, ask=ASK):
    """The decode side's body, and SGLang's prefill call, which is still running."""
    if prefill.config.engine != "sglang":
        return await first_call(prefill, path, ask), asyncio.create_task(asyncio.sleep(0))

    async def status(body):
        async with prefill.open(path, **body) as response:
            return response.status

    body = ask | room(prefill)
    return body, asyncio.create_task(status(body))


@in_every_dialect
@pytest.mark.parametrize(
    ("path", "ask"),
    [
        (CHAT, ASK),
        (CHAT, {"messages": user("hello"), "n": 2}),
        (COMPLETIONS, {"prompt": words(64), "max_tokens": 1}),
    ],
)
async def test_a_disaggregated_stream_equals_the_combined_one(start, engine, path, ask):
    prefill, decode = await start_pair(start, engine)
    combined = await (await start(engine=engine)).post(path, stream=True, **ask)
    body, prefill_call = await begin(prefill, path, ask)
    events = await decode.post(path, stream=True, **body)

    def choices(stream):
        return sorted((event["choices"][0] for event in stream[:-1]), key=lambda c: c["index"])

    assert choices(events) == choices(combined)
    assert await prefill_call in (None, 200)
    await prefill.until_empty()
    await decode.until_empty()
    assert decode.driver.totals[0].last_pass.prefill_tokens == 0
    assert prefill.driver.totals[0].passes == 1


@with_two_calls
async def test_blocks_are_held_until_fetched_and_only_once(start, engine):
    prefill, decode = await start_pair(start, engine)
    body = await first_call(prefill)
    text = await prefill.get("/metrics" if engine == "vllm" else "/prometheus/metrics")
    assert metric_values(text, "kvroute_mocker_held_blocks") == [7]
    assert (await prefill.get("/mocker/stats"))["held_blocks"] == 7
    await decode.post(CHAT, **body)
    await prefill.until_empty()
    assert "already fetched" in str(await decode.post(CHAT, status=500, **body))
    await decode.until_empty()


@with_two_calls
async def test_blocks_that_nobody_fetches_expire(start, engine):
    prefill, decode = await start_pair(start, engine, handoff_seconds=0.05)
    body = await first_call(prefill)
    await prefill.until_empty()
    error, done = await decode.post(CHAT, stream=True, **body)
    assert (error["error"]["code"], done) == (500, "[DONE]")
    await decode.until_empty()


async def test_a_decode_worker_that_is_waiting_keeps_the_hold_alive(start):
    prefill, decode = await start_pair(start, "vllm", decode_speedup=CRAWL, handoff_seconds=1.5)
    body = await first_call(prefill)
    async with decode.open(CHAT, stream=True, **body) as response:
        await prefill.until_empty()
        assert decode.driver.engine.ranks[0].running
        assert response.status == 200


@in_every_dialect
async def test_an_abort_in_mid_transfer_frees_both_sides(start, engine):
    prefill, decode = await start_pair(start, engine, decode_speedup=CRAWL)
    body, prefill_call = await begin(prefill, ask={"messages": user(words(4000))})
    async with decode.open(CHAT, stream=True, **body):
        await until(lambda: prefill.stats().held_blocks and decode.stats().used_blocks, "transfer")
    await prefill.until_empty()
    await decode.until_empty()
    assert await prefill_call in (None, 500)


@in_every_dialect
async def test_a_prefill_worker_that_dies_in_mid_transfer_fails_the_decode(start, engine):
    prefill, decode = await start_pair(start, engine, decode_speedup=CRAWL)
    body, prefill_call = await begin(prefill, ask={"messages": user(words(4000))})
    decode_call = asyncio.create_task(decode.post(CHAT, status=500, **body))
    await until(lambda: prefill.stats().held_blocks and decode.stats().used_blocks, "transfer")
    await prefill.close()
    assert "KV transfer failed" in str(await decode_call)
    await decode.until_empty()
    await asyncio.gather(prefill_call, return_exceptions=True)


@in_every_dialect
async def test_a_decode_worker_that_dies_frees_the_prefill(start, engine):
    prefill, decode = await start_pair(start, engine, decode_speedup=CRAWL)
    body, prefill_call = await begin(prefill, ask={"messages": user(words(4000))})
    scheduler = prefill.driver.engine.ranks[0]
    expiry = max(scheduler.held.values(), default=0)
    async with decode.open(CHAT, stream=True, **body):
        [held] = await until(lambda: list(scheduler.held), "held blocks")
        await until(lambda: scheduler.held[held] > expiry, "the decode side to renew them")
        await decode.close()
        await prefill.until_empty()
    await prefill_call


@in_every_dialect
async def test_a_different_prompt_on_the_decode_side_is_refused(start, engine):
    prefill, decode = await start_pair(start, engine)
    body, prefill_call = await begin(prefill, COMPLETIONS, {"prompt": words(40)})
    error = await decode.post(COMPLETIONS, status=500, **body | {"prompt": words(41)})
    assert "different prompts" in str(error)
    assert await prefill_call in (None, 500)
    await prefill.until_empty()
    await decode.until_empty()


@with_two_calls
async def test_either_role_also_serves_a_plain_request(start, engine):
    pair = await start_pair(start, engine)
    texts = {streamed_text(await mocker.post(CHAT, stream=True, **ASK)) for mocker in pair}
    assert len(texts) == 1


async def test_vllm_counts_fetched_tokens_as_cached_and_needs_all_its_parameters(start):
    prefill, decode = await start_pair(start, "vllm")
    body = await first_call(prefill)
    for name in ("remote_request_id", "remote_host", "remote_block_ids"):
        params = body["kv_transfer_params"] | {name: None}
        await decode.post(CHAT, status=500, **body | {"kv_transfer_params": params})
    usage = (await decode.post(CHAT, **body))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


async def test_trtllm_refuses_a_broken_hand_off(start):
    prefill, decode = await start_pair(start, "trtllm")
    body = await first_call(prefill)
    for change in (
        {"first_gen_tokens": None},
        {"ctx_request_id": None},
        {"encoded_opaque_state": "e30="},
        {"encoded_opaque_state": "not base64"},
        {"request_type": "other"},
    ):
        params = body["disaggregated_params"] | change
        await decode.post(CHAT, status=400, **body | {"disaggregated_params": params})
    await (await start(engine="trtllm")).post(CHAT, status=400, **body)


async def test_trtllm_holds_nothing_when_the_first_token_ends_the_answer(start):
    prefill, _ = await start_pair(start, "trtllm")
    params = {"request_type": "context_only"}
    [choice] = (await prefill.post(CHAT, **ASK, stop=" ", disaggregated_params=params))["choices"]
    assert choice["finish_reason"] == "stop"
    assert choice["disaggregated_params"]["ctx_request_id"] is None
    assert prefill.stats().held_blocks == 0


class TestSglang:
    async def test_both_roles_refuse_a_request_with_no_room(self, start):
        for mocker in await start_pair(start, "sglang"):
            error = await mocker.post(CHAT, status=400, **ASK)
            assert "without bootstrap room id" in error["message"]

    async def test_the_decode_side_may_come_first(self, start):
        prefill, decode = await start_pair(start, "sglang")
        decode_call = asyncio.create_task(decode.post(CHAT, **ASK, **room(prefill)))
        await until(lambda: decode.stats().used_blocks, "reserved blocks")
        text = await decode.get("/metrics")
        assert metric_values(text, "sglang:num_decode_transfer_queue_reqs") == [1]
        await prefill.post(CHAT, **ASK, **room(prefill))
        assert (await decode_call)["usage"]["completion_tokens"] == 40

    async def test_a_side_that_is_left_alone_times_out(self, start):
        pair = await start_pair(start, "sglang", handoff_seconds=0.05)
        for mocker in pair:
            assert (
                "room 7" in (await mocker.post(CHAT, status=500, **ASK, **room(pair[0])))["message"]
            )
            await mocker.until_empty()

    async def test_a_room_in_use_is_refused_and_an_abort_frees_it(self, start):
        prefill, _ = await start_pair(start, "sglang")
        body, prefill_call = await begin(prefill)
        await until(lambda: prefill.stats().requests_in_flight, "the room")
        await prefill.post(CHAT, status=400, **body)
        prefill_call.cancel()
        await prefill.until_empty()

    async def test_an_aborted_prefill_fails_the_decode(self, start):
        prefill = await start(engine="sglang", role="prefill", bootstrap_port=0, speedup=CRAWL)
        decode = await start(engine="sglang", role="decode")
        body, prefill_call = await begin(prefill)
        decode_call = asyncio.create_task(decode.post(CHAT, status=500, **body))
        await until(lambda: prefill.stats().used_blocks, "the prefill to start")
        prefill_call.cancel()
        await decode_call
        await prefill.until_empty()
        await decode.until_empty()

    async def test_a_pinned_prefill_rank_must_follow_the_room_or_be_named(self, start):
        prefill, decode = await start_pair(start, "sglang", dp_size=2)
        pin, body = {"X-Data-Parallel-Rank": "0"}, ASK | room(prefill, number=7)
        await prefill.post(CHAT, pin, status=500, **body)
        for named, status in ((0, 200), (1, 500)):
            body["disagg_prefill_dp_rank"] = named
            await asyncio.gather(
                prefill.post(CHAT, pin, status, **body), decode.post(CHAT, None, status, **body)
            )
            await prefill.until_empty()
