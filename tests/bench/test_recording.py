"""`--record-trace`: what the file holds, its bounds, and that it replays as the traffic ran."""

import asyncio
import json
import os
import random
from contextlib import AsyncExitStack
from statistics import fmean

import pytest

from kvroute_bench.live import replay
from kvroute_bench.sim import Pool, Scenario, simulate
from kvroute_bench.sim.blocks import pooled_lru_hit_rate
from kvroute_bench.traces import Trace, load_trace
from kvroute_bench.traces.users import Sessions
from kvroute_common.bus.memory import MemoryBus
from kvroute_common.errors import UserError
from kvroute_common.hashing import pack_tokens
from kvroute_router.base.prompt import Prompt
from kvroute_router.recording import recorder as recorder_module
from kvroute_router.recording.recorder import TraceRecorder
from kvroute_router.recording.rows import Finished, RowWriter
from support.mockers import user, words
from support.stack import MODEL, Stack
from support.waiting import until

KEY = b"k" * 32


def finished(tokens, at=0.0, session_id=None, salt=None):
    prompt = Prompt(pack_tokens(tokens), len(tokens), True)
    return Finished("pool", (None, salt), session_id, prompt, 10, 1.8e9 + at, 1.8e9 + at + 1)


def row(request, key=KEY):
    return json.loads(RowWriter().line(request, key))


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_ids_follow_the_prefix_and_need_the_key_and_the_salt():
    tokens = list(range(1100))
    first, fork = row(finished(tokens)), row(finished(tokens[:600] + [7] * 500))
    assert [a == b for a, b in zip(first["hash_ids"], fork["hash_ids"], strict=True)] == [
        True,
        False,
        False,
    ]
    for other in (row(finished(tokens), b"x" * 32), row(finished(tokens, salt="theirs"))):
        assert not {*first["hash_ids"]} & {*other["hash_ids"]}
        assert first["head_ids"][:8] != other["head_ids"][:8]
    named = [
        row(finished(tokens, session_id="alice"), key)["session_id"]
        for key in (KEY, KEY, b"x" * 32)
    ]
    assert named[0] == named[1] != named[2]


@pytest.mark.parametrize("opening_tokens", [150, 1500, 12_000, 70_000])
def test_two_routers_files_keep_hits_and_sessions_at_any_prompt_size(tmp_path, opening_tokens):
    chance, writers, lines = random.Random(1), [RowWriter(), RowWriter()], [[], []]
    system = chance.choices(range(1000), k=opening_tokens // 3)
    hit = total = 0
    for session in range(6):
        tokens, held = system, len(system) if session else 0
        for turn in range(4):
            added = chance.randrange(opening_tokens // 4, opening_tokens // 2)
            tokens = tokens + chance.choices(range(1000), k=added)
            hit, total, held = hit + held // 16 * 16, total + len(tokens), len(tokens)
            lines[turn % 2].append(
                writers[turn % 2].line(finished(tokens, session + 10 * turn), KEY)
            )
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path, content in zip(paths, lines, strict=True):
        path.write_bytes(b"".join(content))
    assert [each["delay"] for each in rows(paths[0])[:2]] == [0, 19_000]
    trace = load_trace(*map(str, paths))
    assert pooled_lru_hit_rate(trace, 2**24, trace.chunk_tokens) == pytest.approx(
        hit / total, abs=0.01
    )
    assert [[turn.delay_s for turn in turns] for turns in Sessions(trace).turns] == [
        [0, 9, 9, 9]
    ] * 6


async def test_recording_stops_at_the_limit_with_whole_rows_even_after_a_restart(tmp_path, caplog):
    path = tmp_path / "trace.jsonl"
    for _ in range(2):
        recorder = TraceRecorder(path, 1000)
        async with recorder.running(MemoryBus(), "key"):
            for _ in range(20):
                recorder.add(finished(range(40)))
    assert 800 < path.stat().st_size <= 1000
    assert {each["input_length"] for each in rows(path)} == {40}
    assert path.stat().st_mode & 0o777 == 0o600
    assert f"{path} is full" in caplog.text


async def test_a_stalled_file_holds_nobody_and_keeps_little(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_WAITING_BYTES", 100_000)
    os.mkfifo(path := tmp_path / "pipe")
    recorder = TraceRecorder(path)
    async with AsyncExitStack() as stack:
        unread = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        await stack.enter_async_context(recorder.running(MemoryBus(), "key"))
        stack.callback(os.close, unread)
        for _ in range(1000):
            recorder.add(finished(range(1000)))
        assert recorder.dropped_rows > 800
    assert recorder.is_stopped


async def test_a_file_that_cannot_be_opened_is_an_error_at_the_start(tmp_path):
    with pytest.raises(UserError, match=r"cannot write .*No such file"):
        async with TraceRecorder(tmp_path / "no" / "file", 1).running(MemoryBus(), "key"):
            pass


async def test_live_routers_write_the_same_ids_and_no_text(processes, tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    async with Stack(processes) as stack:
        stack.add_worker("--speedup", 100)
        routers = [stack.add_router("--record-trace", path) for path in paths]
        await stack.ready()
        body = {"model": MODEL, "messages": user(words(1500)), "max_tokens": 7}

        async def agree():
            for router, is_streaming in zip(routers, (True, False), strict=True):
                url, headers = f"{router.url}/v1/chat/completions", {"x-session-id": "alice"}
                async with stack.http.post(
                    url, json=body | {"stream": is_streaming}, headers=headers
                ) as reply:
                    await reply.read()
            last = [rows(path)[-1:] for path in paths]
            return all(last) and last[0][0]["hash_ids"] == last[1][0]["hash_ids"]

        await until(agree, "the same ids in both files", 30)
    for path in paths:
        last = rows(path)[-1]
        assert (len(last["hash_ids"]), last["output_length"]) == (3, 7)
        texts = [value for value in last.values() if isinstance(value, str) and value != "test"]
        assert set("".join(texts)) <= set("0123456789abcdef")


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("workload", "rate"), [("chat", 4), ("agents", 1)])
async def test_recorded_traffic_replays_as_it_ran(processes, tmp_path, workload, rate):
    """Two routers take a conversation's turns alternately, for about a minute."""
    paths, cache_tokens = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], 262_144
    requests = load_trace(workload, limit=rate * 80, rate=rate).requests
    async with Stack(processes) as stack:
        for _ in range(3):
            stack.add_worker("--cache-tokens", cache_tokens)
        routers = [stack.add_router("--record-trace", path) for path in paths]
        await stack.ready()
        halves = (
            replay(Trace(requests[number::2]), router.url, form="ids", prompt_seed=1)
            for number, router in enumerate(routers)
        )
        live = await asyncio.gather(*halves)
        await until(lambda: sum(len(rows(path)) for path in paths) == len(requests), "every row")
    trace = load_trace(*map(str, paths))
    scenario = Scenario(pool=Pool(3), cache_tokens=cache_tokens, routers=2)
    simulated = simulate(trace, scenario._replace(block_size=trace.chunk_tokens))
    tokens = [sum(each["input_length"] for each in rows(path)) for path in paths]
    hit_rate = fmean([each.hit_rate for each in live], tokens)
    ttft_ms = fmean(each.ttft_mean_ms for each in live)
    print(f"live {hit_rate:.1%}, {ttft_ms:.0f} ms")
    print(f"simulated {simulated.hit_rate:.1%}, {simulated.ttft_mean_ms:.0f} ms")
    assert simulated.hit_rate == pytest.approx(hit_rate, abs=0.03)
    assert simulated.ttft_mean_ms == pytest.approx(ttft_ms, rel=0.15)
