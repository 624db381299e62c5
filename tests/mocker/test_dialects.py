"""Where SGLang and TensorRT-LLM differ from vLLM."""

import asyncio
import json
from pathlib import Path

import pytest

from support.mockers import (
    ANY_PORT,
    CHAT,
    COMPLETIONS,
    metric_values,
    replayed_events,
    user,
    words,
)
from support.waiting import until

WIRE_SAMPLES = Path(__file__).parents[1] / "data/wire-samples.jsonl"


@pytest.mark.parametrize(
    ("engine", "adapter"),
    [
        ("vllm", {"model": "sql"}),
        ("sglang", {"model": "mock:sql"}),
        ("sglang", {"lora_path": "sql"}),
        ("trtllm", {"lora_request": {"lora_name": "sql", "lora_int_id": 1}}),
    ],
)
async def test_adapters_and_salts_split_the_cache(start, engine, adapter):
    mocker = await start(engine=engine, adapters=("sql",))
    variants = [
        {},
        adapter,
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        adapter | {"cache_salt": "a"},
    ]
    for expected in (0, 32):
        assert [await mocker.cached_tokens(words(40), **v) for v in variants] == [expected] * 5
    without = await start(engine=engine)
    await without.post(COMPLETIONS, status=404 if engine == "vllm" else 400, prompt="hi", **adapter)


class TestSglang:
    async def test_events_have_the_fields_of_its_own_publisher(self, start):
        sglang = await start(engine="sglang", cache_tokens=400, events=ANY_PORT, replay=ANY_PORT)
        await sglang.cached_tokens(words(320))
        await sglang.cached_tokens(words(320))
        await sglang.cached_tokens(words(320), cache_salt="tenant")
        lines = map(json.loads, WIRE_SAMPLES.read_text().splitlines())
        [release] = [line for line in lines if line["version"] == "1.0.1"]
        real = {sample["name"]: sample["decoded"][1][0] for sample in release["published"]}
        ours = await replayed_events(sglang.replay)
        assert [list(event) for event in ours] == [
            list(real[name]) for name in ("cleared", "stored", "removed", "salted")
        ]
        assert -(2**63) <= min(ours[1]["block_hashes"]) < 0 < max(ours[1]["block_hashes"]) < 2**63

    async def test_a_decode_pass_keeps_the_last_hit_reading_and_a_miss_replaces_it(self, start):
        sglang = await start(engine="sglang")

        async def reading():
            [value] = metric_values(await sglang.get("/metrics"), "sglang:cache_hit_rate")
            assert (await sglang.get("/v1/loads"))["loads"][0]["cache_hit_rate"] == value
            return value

        await sglang.cached_tokens(words(40))
        await sglang.post(COMPLETIONS, prompt=words(40), max_tokens=50)
        assert await reading() == 0.8
        await sglang.cached_tokens(words(40, start=3))
        assert await reading() == 0

    async def test_the_header_pins_a_rank_and_wins_over_the_body(self, start):
        sglang = await start(engine="sglang", dp_size=2)
        await sglang.cached_tokens(words(40), routed_dp_rank=1)
        assert await sglang.cached_tokens(words(40), routed_dp_rank=1) == 32
        header = {"X-Data-Parallel-Rank": "0"}
        assert await sglang.cached_tokens(words(40), header, routed_dp_rank=1) == 0
        for bad in ("x", "2"):
            error = await sglang.post(COMPLETIONS, {"X-Data-Parallel-Rank": bad}, 400, prompt="hi")
            assert error["object"] == "error"
        assert metric_values(await sglang.get("/metrics"), "sglang:prompt_tokens_total") == [40, 80]

    async def test_server_info_names_the_event_sockets(self, start):
        sglang = await start(engine="sglang", block_size=1, events=ANY_PORT, replay=ANY_PORT)
        info = (await sglang.get("/server_info"))["kv_events"]
        assert f"tcp://{info['endpoint_host']}:{info['endpoint_port_base']}" == sglang.events
        assert sglang.replay.endswith(f":{info['replay_endpoint_port_base']}")
        assert info["block_size"] == 1
        await sglang.cached_tokens(words(7))
        assert await sglang.cached_tokens(words(7)) == 6
        await sglang.get("/flush_cache")
        assert await sglang.cached_tokens(words(7)) == 0

    async def test_given_ids_replace_the_messages(self, start):
        reply = await (await start(engine="sglang")).post(
            CHAT, messages=user("hi"), input_ids=[5, 6], return_prompt_token_ids=True
        )
        assert reply["choices"][0]["prompt_token_ids"] == [5, 6]

    async def test_it_drains_and_says_so(self, start):
        sglang = await start(engine="sglang", speedup=1)
        async with sglang.open(COMPLETIONS, prompt="hi", max_tokens=100_000, stream=True):
            draining = asyncio.create_task(sglang.drain())
            await sglang.get("/health", status=503)
            await sglang.post(COMPLETIONS, status=503, prompt="hi")
            assert not draining.done()
        await asyncio.wait_for(draining, 30)


class TestTrtllm:
    async def test_polling_drains_the_events(self, start):
        trtllm = await start(engine="trtllm", block_size=4, cache_tokens=12)
        await trtllm.cached_tokens(list(range(10, 19)))
        await trtllm.cached_tokens(list(range(20, 25)))
        events = await trtllm.post("/kv_cache_events")
        assert [event["event_id"] for event in events] == [0, 1, 2, 3]
        created, stored, removed, _ = (event["data"] for event in events)
        assert created == {"type": "created", "num_blocks_per_cache_level": [3, 0]}
        tokens = [token["token_id"] for block in stored["blocks"] for token in block["tokens"]]
        assert (stored["parent_hash"], tokens) == (None, list(range(10, 18)))
        assert removed == {"type": "removed", "block_hashes": [stored["blocks"][1]["block_hash"]]}

        polling = asyncio.create_task(trtllm.post("/kv_cache_events"))
        await trtllm.cached_tokens(list(range(30, 35)))
        later = await polling or await trtllm.post("/kv_cache_events")
        assert later[0]["event_id"] == 4

    async def test_overflow_drops_the_oldest_events(self, start):
        trtllm = await start(engine="trtllm", buffer_steps=2)
        for number in range(4):
            await trtllm.cached_tokens(words(20, start=number))
        assert [event["event_id"] for event in await trtllm.post("/kv_cache_events")] == [3, 4]

    async def test_each_rank_counts_its_own_events_and_takes_its_share(self, start):
        trtllm = await start(engine="trtllm", dp_size=2)
        for _ in range(2):
            await trtllm.cached_tokens(words(20))
        events = await trtllm.post("/kv_cache_events")
        found = sorted((event["attention_dp_rank"], event["event_id"]) for event in events)
        assert found == [(0, 0), (0, 1), (1, 0), (1, 1)]

    async def test_with_a_zmq_address_events_go_there(self, start):
        trtllm = await start(engine="trtllm", events=ANY_PORT, replay=ANY_PORT)
        await trtllm.cached_tokens(words(20))
        assert [event["type"] for event in await replayed_events(trtllm.replay)] == ["BlockStored"]

    async def test_metrics_are_drained_iteration_records(self, start):
        trtllm = await start(engine="trtllm", speedup=1)
        async with trtllm.open(COMPLETIONS, prompt=words(40), max_tokens=99_999, stream=True) as r:
            await r.content.readline()
            records = await trtllm.get("/metrics")
            text = await trtllm.get("/prometheus/metrics")
        assert records[-1]["numActiveRequests"] == 1
        assert records[-1]["kvCacheStats"]["tokensPerBlock"] == 16
        assert 40 in [record["inflightBatchingStats"]["numCtxTokens"] for record in records]
        assert metric_values(text, "trtllm_num_requests_running") == [1]
        await until(lambda: trtllm.stats().used_blocks == 0, "the abort")
        later = await trtllm.get("/metrics")
        assert later[0]["iter"] >= records[-1]["iter"]
        assert later[-1]["kvCacheStats"]["usedNumBlocks"] == 0

    @pytest.mark.parametrize("field", ["kv_transfer_params", "bootstrap_room", "routed_dp_rank"])
    async def test_another_engines_fields_are_refused(self, start, field):
        trtllm = await start(engine="trtllm")
        error = await trtllm.post(CHAT, status=400, messages=user("hi"), **{field: None})
        assert field in error["message"]


async def test_sglangs_responses_ignore_a_field_that_only_its_chats_have(start):
    sglang = await start(engine="sglang")
    await sglang.post("/v1/responses", input="hi", return_prompt_token_ids=True)
