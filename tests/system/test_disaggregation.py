"""Separate prefill and decode workers, as real processes, in each dialect."""

import asyncio

import pytest

from support.stack import Stack
from support.traffic import CHAT, chat, chat_body
from support.waiting import until

# About half a second of prefill, so that a test can act while it runs.
LONG = 16_000


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
async def test_a_split_request_equals_a_whole_one_and_no_end_leaves_anything_held(
    processes, engine
):
    async with Stack(processes) as stack:
        flags = ("--handoff-seconds", 3)
        prefill = stack.add_worker(*flags, engine=engine, role="prefill")
        decode = stack.add_worker(*flags, engine=engine, role="decode")
        router = stack.add_router()
        combined = stack.add_engine(engine=engine)
        await stack.ready()
        await until(lambda: stack.engine_stats(combined), "the combined engine", timeout=120)

        async def reaches(worker, figure="requests_in_flight"):
            async def has_it():
                return (await stack.engine_stats(worker))[figure]

            await until(has_it, f"{figure} on {worker.id}")

        def begin(seed, tokens):
            body = chat_body(seed, words=LONG, tokens=tokens)
            return asyncio.create_task(chat(stack.http, router.url, body))

        for stream in (True, False):
            body = chat_body(stream, words=1000, tokens=12, stream=stream)
            split, whole = [await chat(stack.http, u, body) for u in (router.url, combined.url)]
            assert (split.error, split.worker, split.text) == (None, decode.id, whole.text)
        handoffs = "kvroute_prefill_handoffs_total"
        assert await stack.metric(router.admin_url, handoffs, outcome="ok") == 2

        # The client leaves during prefill, during the transfer, and during decoding.
        for worker in (prefill, decode):
            request = begin(f"leaves at {worker.id}", 10_000)
            await reaches(worker, "used_blocks")
            request.cancel()
            await stack.settled()
        body = chat_body("leaves late", words=1000, tokens=10_000)
        async with stack.http.post(router.url + CHAT, json=body) as response:
            await response.content.readany()
        await stack.settled()

        request = begin("decode dies", 10_000)
        await reaches(decode, "used_blocks")
        decode.engine.kill()
        # Where a prefill worker can serve alone, it may have taken the request over.
        await asyncio.wait([request], timeout=1)
        request.cancel()
        await stack.settled([prefill])
        decode.engine.start()
        await until(lambda: stack.engine_stats(decode), "the decode engine", timeout=120)
        await stack.ready()

        request = begin("prefill dies", 4)
        await reaches(prefill, "used_blocks")
        prefill.engine.kill()
        answer = await request
        assert answer.error is None or engine == "sglang"
        await stack.settled([decode])
        after = await chat(stack.http, router.url, chat_body("no prefill pool", words=1000))
        assert (after.error is None) == (engine != "sglang")
        assert "Traceback" not in router.process.log
