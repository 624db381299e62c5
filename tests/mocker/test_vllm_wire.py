"""The vLLM dialect beside captures of a real vLLM."""

import asyncio
import base64
import json
from pathlib import Path

import msgspec
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from kvroute_mocker.publisher import rank_address
from support.mockers import (
    ANY_PORT,
    CHAT,
    COMPLETIONS,
    metric_values,
    replay_frames,
    replayed_events,
    sse_events,
    user,
    words,
    zmq_socket,
)
from support.waiting import until

CAPTURES = Path(__file__).parents[1] / "data/vllm-set-a"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def captured(name):
    return [json.loads(line) for line in (CAPTURES / name).read_text().splitlines()]


def by_name(lines):
    return pytest.mark.parametrize("line", lines, ids=[line["name"] for line in lines])


def shape(value):
    """Keys and types, all the way down."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return sorted({json.dumps(shape(item), sort_keys=True) for item in value})
    return type(value).__name__


def shapes_by_choice(events):
    """How choices interleave is chance."""
    *chunks, done = events
    assert done == "[DONE]"
    chunks.sort(key=lambda chunk: [choice["index"] for choice in chunk["choices"]] or [99])
    return list(map(shape, chunks))


def samples(text):
    families = text_string_to_metric_families(text)
    return {s.name: (family.type, set(s.labels)) for family in families for s in family.samples}


HTTP = captured("http.jsonl")


@pytest.fixture
async def vllm(start):
    return await start(
        model=MODEL, block_size=32, max_model_len=1024, events=ANY_PORT, replay=ANY_PORT
    )


@by_name([line for line in HTTP if line.get("sse_file")])
async def test_streams_have_the_real_events(vllm, line):
    real = sse_events((CAPTURES / line["sse_file"]).read_text())
    ours = await vllm.post(line["path"], **line["request"])
    assert shapes_by_choice(ours) == shapes_by_choice(real)


@by_name([line for line in HTTP if line["name"] in ("question-0", "text")])
async def test_whole_responses_have_the_real_fields(vllm, line):
    assert shape(await vllm.post(line["path"], **line["request"])) == shape(line["response"])


@by_name(captured("errors.jsonl"))
async def test_odd_requests_get_the_real_answer(vllm, line):
    async with vllm.session.post(
        vllm.url + line["path"], data=line["request_body"], headers=line["headers"]
    ) as response:
        status, kind, text = (
            response.status,
            response.headers["Content-Type"],
            await response.text(),
        )
    assert (status, kind) == (line["status"], line["content_type"])
    if "stream" in kind:
        assert sse_events(text) == sse_events(line["response_body"])
        return
    ours, real = json.loads(text), json.loads(line["response_body"])
    assert shape(ours) == shape(real)
    if "error" in real:
        assert ours["error"]["type"] == real["error"]["type"]
        assert line["name"] == "bad-json" or ours["error"]["param"] == real["error"]["param"]


async def test_discovery_routes_have_the_real_fields(vllm):
    for line in HTTP:
        if line["scenario"] == "discovery":
            assert shape(await vllm.get(line["path"])) == shape(line["response"])
    real = json.loads((CAPTURES / "models.json").read_text())
    real["data"][0]["permission"] = []
    assert shape(await vllm.get("/v1/models")) == shape(real)
    assert await vllm.get("/version") == {"version": "0.32.0"}


async def test_every_vllm_series_exists_in_the_real_engine_with_those_labels(vllm):
    real = samples((CAPTURES / "metrics-loaded.txt").read_text())
    ours = {n: s for n, s in samples(await vllm.get("/metrics")).items() if "kvroute" not in n}
    assert ours.pop("vllm:cache_config_info")[1] <= real["vllm:cache_config_info"][1]
    assert {"process_start_time_seconds", "vllm:kv_cache_usage_perc"} <= ours.keys()
    assert ours == {name: real.get(name) for name in ours}


async def test_metrics_follow_the_load(start):
    vllm = await start(cache_tokens=64_000, max_num_seqs=1, speedup=1)
    await vllm.cached_tokens(words(100))
    body = {"prompt": words(100), "max_tokens": 50_000, "stream": True}
    async with vllm.open(COMPLETIONS, **body) as running, vllm.open(COMPLETIONS, **body):
        await running.content.readline()

        async def queued():
            text = await vllm.get("/metrics")
            return metric_values(text, "vllm:num_requests_waiting") == [1] and text

        text = await until(queued, "a waiting request")
        assert metric_values(text, "vllm:num_requests_running") == [1]
        assert metric_values(text, "vllm:prefix_cache_hits_total") == [96]
        assert metric_values(text, "vllm:prefix_cache_queries_total") == [200]
        assert metric_values(text, "vllm:kv_cache_usage_perc")[0] >= 7 / 4000
        assert metric_values(text, "kvroute_mocker_pass_batch_size") == [1]
        assert 'num_gpu_blocks="4001"' in text
        assert await vllm.post("/reset_prefix_cache") == {"success": False}
    await vllm.until_empty()
    assert metric_values(await vllm.get("/metrics"), "vllm:kv_cache_usage_perc") == [0]
    assert await vllm.post("/reset_prefix_cache") == {"success": True}
    assert await vllm.cached_tokens(words(100)) == 0


async def test_events_have_the_real_fields(start):
    vllm = await start(block_size=32, cache_tokens=160, events=ANY_PORT, replay=ANY_PORT)
    await vllm.post(COMPLETIONS, prompt=words(90), max_tokens=20, cache_salt="tenant")
    await vllm.cached_tokens(words(100, start=7))
    await vllm.post("/reset_prefix_cache")
    payloads = [base64.b64decode(line["frames"][2]) for line in captured("zmq.jsonl")]
    real = [shape(event) for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]
    ours = await replayed_events(vllm.replay)
    assert [event["type"] for event in ours] == [
        *["BlockStored"] * 2,
        *["BlockRemoved"] * 2,
        "BlockStored",
        "AllBlocksCleared",
    ]
    assert all(shape(event) in real for event in ours)


async def test_events_carry_the_tokens_the_adapter_and_the_salt(start):
    vllm = await start(adapters=("sql",), events=ANY_PORT, replay=ANY_PORT)
    prompt = list(range(100, 140))
    reply = await vllm.post(
        COMPLETIONS, model="sql", prompt=prompt, max_tokens=9, cache_salt="s", return_token_ids=True
    )
    first, second = await replayed_events(vllm.replay)
    assert first["token_ids"] + second["token_ids"] == prompt + reply["choices"][0]["token_ids"][:8]
    assert second["parent_block_hash"] == first["block_hashes"][-1]
    assert (first["lora_id"], first["lora_name"]) == (1, "sql")
    assert first["extra_keys"] + second["extra_keys"] == [["sql", "s"], ["sql"], ["sql"]]
    cards = (await vllm.get("/v1/models"))["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("mock", None), ("sql", "mock")]


@pytest.mark.parametrize("engine_connects", [False, True])
async def test_live_batches_equal_the_replayed_ones(start, engine_connects):
    async with zmq_socket(zmq.SUB) as subscriber, asyncio.timeout(30):
        subscriber.subscribe(b"")
        if engine_connects:
            subscriber.bind(ANY_PORT)
        address = subscriber.last_endpoint.decode() or ANY_PORT
        vllm = await start(events=address, events_connect=engine_connects, replay=ANY_PORT)
        if not engine_connects:
            subscriber.connect(vllm.events)
        # A subscription takes a moment to arrive, and earlier batches are lost.
        while not await subscriber.poll(20):
            vllm.reset_cache()
        live = await subscriber.recv_multipart()
    replayed = await replay_frames(vllm.replay, int.from_bytes(live[1], "big"))
    assert replayed[0] == [b"", *live]
    assert shape(msgspec.msgpack.decode(live[2])[0]) == "float"


async def test_replay_gives_what_is_left_of_the_buffer_and_the_real_end_marker(start):
    vllm = await start(events=ANY_PORT, replay=ANY_PORT, buffer_steps=3)
    for _ in range(5):
        vllm.reset_cache()
    marker = list(map(base64.b64decode, captured("replay.jsonl")[0]["replies"][-1]))
    for first, expected in ((0, [2, 3, 4]), (4, [4]), (99, [])):
        *batches, end = await replay_frames(vllm.replay, first)
        assert [int.from_bytes(frames[2], "big") for frames in batches] == expected
        assert end == marker


async def test_a_pinned_request_runs_and_publishes_on_its_rank(start):
    vllm = await start(dp_size=3, events=ANY_PORT, replay=ANY_PORT)
    hits = [await vllm.cached_tokens(words(40), {"X-data-parallel-rank": r}) for r in "2212"]
    assert hits == [0, 32, 0, 32]
    assert (await vllm.get("/metrics")).count(f'num_gpu_blocks="{3 * 32_769}"') == 3
    sources = await vllm.get("/kv_event_sources")
    assert sources["2"]["endpoint"] == rank_address(vllm.events, 2)
    for rank, batches in enumerate((0, 1, 1)):
        replies = (await replay_frames(sources[str(rank)]["replay_endpoint"]))[:-1]
        assert [msgspec.msgpack.decode(reply[-1])[2] for reply in replies] == [rank] * batches


async def test_tokenize_and_render_give_the_tokens_that_run(vllm):
    body = {"messages": user("hello there")}
    ran = (await vllm.post(CHAT, max_tokens=1, return_token_ids=True, **body))["prompt_token_ids"]
    assert await vllm.post("/tokenize", **body) == {
        "count": len(ran),
        "max_model_len": 1024,
        "tokens": ran,
    }
    assert (await vllm.post(f"{CHAT}/render", **body))["token_ids"] == ran
    rendered = await vllm.post(f"{COMPLETIONS}/render", prompt=[words(3), words(5)])
    assert [len(each["token_ids"]) for each in rendered] == [3, 5]
