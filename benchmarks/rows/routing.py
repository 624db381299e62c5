"""Every router on the same eight workers, live.

Prompts and caches are an eighth of their real size, and time runs four times as fast. Figures are
scaled back to real time, so a router's own delay counts four times. Workers count the hits.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row
from benchmarks.rig import routers
from benchmarks.rig.load import Request, Vocabulary, completion, require_success
from benchmarks.rig.processes import Rig, Setup
from benchmarks.rig.workers import Pace, set_pace, start_workers, total_stats
from kvroute_mocker.core import DEFAULT_TIMING

WORKERS, CACHE_BLOCKS = 8, 4096
TIME_SCALE, PROMPT_SCALE, OUTPUT_SCALE = 4, 8, 32
# Prefill as in the default profile, and a token every 27 ms, as from a busy engine.
PACE = Pace(
    prompt_seconds=DEFAULT_TIMING.pass_ms / 1000 / TIME_SCALE,
    prefill_seconds=DEFAULT_TIMING.prefill_token_ms / 1000 * PROMPT_SCALE / TIME_SCALE,
    pair_seconds=DEFAULT_TIMING.prefill_pair_ms / 1000 * PROMPT_SCALE**2 / TIME_SCALE,
    decode_seconds=0.027 * OUTPUT_SCALE / TIME_SCALE,
)
TRACE_BLOCK_TOKENS, TRACE_REQUESTS = 512, 3000
PEERS = {routers.VLLM_ROUTER: routers.vllm_router, routers.TUNED_DYNAMO: routers.tuned_dynamo}

# The documents fill about three quarters of the pool's cache.
DOCUMENTS, DOCUMENT_BLOCKS, QUESTION_BLOCKS, QUESTIONS = 200, 32, 2, 6000
QUESTIONS_PER_SECOND = 28


class Arrival(NamedTuple):
    """A line of a Mooncake trace."""

    timestamp: float
    input_length: int
    output_length: int
    hash_ids: list[int]


class Outcome(NamedTuple):
    hit_rate: float
    ttft_ms: float
    workers_ttft_ms: float
    busy_share: float


def _questions_about_documents() -> Iterator[Arrival]:
    rng, now_ms = random.Random(1), 0.0
    unique = itertools.count(DOCUMENTS * DOCUMENT_BLOCKS)
    for _ in range(QUESTIONS):
        now_ms += rng.expovariate(QUESTIONS_PER_SECOND) * 1000
        first = rng.randrange(DOCUMENTS) * DOCUMENT_BLOCKS
        ids = [*range(first, first + DOCUMENT_BLOCKS), *itertools.islice(unique, QUESTION_BLOCKS)]
        yield Arrival(now_ms, len(ids) * TRACE_BLOCK_TOKENS, 200, ids)


def _schedule(
    arrivals: Iterable[Arrival], speed: float, words: Vocabulary
) -> Iterator[tuple[float, Request]]:
    @cache
    def block(hash_id: int) -> list[int]:
        chosen = random.Random(hash_id).choices(words.words, k=TRACE_BLOCK_TOKENS // PROMPT_SCALE)
        return [words.ids[word] for word in chosen]

    for arrival in arrivals:
        ids = [id_ for hash_id in arrival.hash_ids for id_ in block(hash_id)]
        prompt = ids[: max(1, arrival.input_length // PROMPT_SCALE)]
        request = completion(prompt, 1 + round(arrival.output_length / OUTPUT_SCALE))
        yield arrival.timestamp / (1000 * TIME_SCALE * speed), request


async def _replay(
    setup: Setup, name: str, start: routers.Start, schedule: Sequence[tuple[float, Request]]
) -> Outcome:
    async with Rig(setup, name.split()[0]) as rig:
        engines = await start_workers(rig, WORKERS, CACHE_BLOCKS)
        await set_pace(rig, engines, PACE)
        router = await start(rig, engines)
        await asyncio.sleep(3)
        clients, balancer = [router.client, *router.replicas], random.Random(1)
        started, sent = time.monotonic(), []
        for due_seconds, request in schedule:
            await asyncio.sleep(max(0, started + due_seconds - time.monotonic()))
            sent.append(asyncio.create_task(balancer.choice(clients).send(request)))
        answers = require_success(await asyncio.gather(*sent))
        stats = await total_stats(rig, engines)
    return Outcome(
        stats.hit_tokens / stats.prompt_tokens,
        statistics.mean(answer.ttft_seconds for answer in answers) * 1000 * TIME_SCALE,
        stats.ttft_seconds / len(answers) * 1000 * TIME_SCALE,
        stats.prefill_seconds / WORKERS / schedule[-1][0],
    )


async def _compare(
    setup: Setup,
    what: str,
    arrivals: Iterable[Arrival],
    speed: float,
    ttft_limit: float,
    hit_limit: float | None,
) -> list[Row]:
    """Each figure is held against whichever peer did better on it."""
    schedule = list(_schedule(arrivals, speed, Vocabulary(setup.peers.model)))
    ours = await _replay(setup, "kvroute", routers.kvroute, schedule)
    theirs = {name: await _replay(setup, name, start, schedule) for name, start in PEERS.items()}
    fastest, slowest = sorted(theirs, key=lambda name: theirs[name].ttft_ms)
    worse, better = sorted(theirs, key=lambda name: theirs[name].hit_rate)
    return [
        Row(
            f"Mean TTFT at the client, {what}",
            *("ms", ours.ttft_ms, ttft_limit, False, fastest, theirs[fastest].ttft_ms),
            f"workers' part {ours.workers_ttft_ms:.0f} and {theirs[fastest].workers_ttft_ms:.0f}"
            f" ms; {slowest}: {theirs[slowest].ttft_ms:.0f} ms,"
            f" workers' part {theirs[slowest].workers_ttft_ms:.0f}",
        ),
        Row(
            f"Hit rate, {what}",
            *("%", ours.hit_rate * 100, hit_limit, True, better, theirs[better].hit_rate * 100),
            f"workers busy {ours.busy_share:.0%} and {theirs[better].busy_share:.0%};"
            f" {worse}: {theirs[worse].hit_rate:.1%}",
        ),
    ]


def _read(trace: Path) -> list[Arrival]:
    with trace.open(encoding="utf-8-sig") as file:
        lines = itertools.islice(filter(str.strip, file), TRACE_REQUESTS)
        return [Arrival(*map(json.loads(line).__getitem__, Arrival._fields)) for line in lines]


def _no_trace(what: str) -> list[Row]:
    note = "needs --trace, with Mooncake's conversation_trace.jsonl"
    return [Row(f"Mean TTFT and hit rate, {what}", "", None, note=note)]


async def _on_trace(
    setup: Setup, speed: int, ttft_limit: float, hit_limit: float | None
) -> list[Row]:
    what = f"conversation trace at {speed}x"
    if setup.trace is None:
        return _no_trace(what)
    return await _compare(setup, what, _read(setup.trace), speed, ttft_limit, hit_limit)


async def with_three_routers(setup: Setup) -> list[Row]:
    """Each request goes to a router at random, as through a Service."""
    what = "three routers, conversation trace at 3x"
    if setup.trace is None:
        return _no_trace(what)
    schedule = list(_schedule(_read(setup.trace), 3, Vocabulary(setup.peers.model)))
    one = await _replay(setup, "one", routers.kvroute, schedule)
    three = await _replay(setup, "three", partial(routers.kvroute, replicas=3), schedule)
    return [
        Row(
            f"Mean TTFT at the client, {what}",
            *("ms", three.ttft_ms, 1.1, False, "one router", one.ttft_ms),
            f"workers' part {three.workers_ttft_ms:.0f} and {one.workers_ttft_ms:.0f} ms",
        ),
        Row(
            f"Hit rate, {what}",
            *("%", three.hit_rate * 100, 0.97, True, "one router", one.hit_rate * 100),
        ),
    ]


async def at_speed_2(setup: Setup) -> list[Row]:
    return await _on_trace(setup, 2, ttft_limit=1.0, hit_limit=None)


async def at_speed_4(setup: Setup) -> list[Row]:
    return await _on_trace(setup, 4, ttft_limit=0.9, hit_limit=1.15)


async def with_long_prefixes(setup: Setup) -> list[Row]:
    arrivals = _questions_about_documents()
    return await _compare(setup, "16k-token documents", arrivals, 1, ttft_limit=0.6, hit_limit=1.3)
