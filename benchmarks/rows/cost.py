"""The router process's CPU per request and per streamed chunk, with four workers."""

import asyncio
from collections.abc import Iterable

from benchmarks.report import Row, scaling
from benchmarks.rig import routers
from benchmarks.rig.load import Request, Vocabulary, chat, completion, random_ids, require_success
from benchmarks.rig.processes import Rig, Setup, cpu_seconds
from benchmarks.rig.routers import VLLM_ROUTER, Router
from benchmarks.rig.workers import Pace, set_pace, start_workers

WORKERS = 4
STREAMS, STREAM_TOKENS, TOKEN_SECONDS = 200, 200, 0.025
DYNAMO = "Dynamo"

SHORT = "Router CPU per short request"
CHUNK = "Router CPU per streamed chunk"
UNSEEN = "Router CPU per 8k-token chat, unseen"
SHARED = "Router CPU per 8k-token chat, shared system prompt"
IDS = "Router CPU per 8k token ids"
# Prompt tokens, and how many such unseen chats are sent, to show how cost grows.
SIZES = {800: 200, 12_800: 50, 128_000: 10}
TARGETS = [
    (SHORT, VLLM_ROUTER, 1.0),
    (CHUNK, VLLM_ROUTER, 1.0),
    (UNSEEN, VLLM_ROUTER, 1.0),
    (UNSEEN, DYNAMO, 0.25),
    (SHARED, VLLM_ROUTER, 0.5),
    (SHARED, DYNAMO, 0.25),
    (IDS, VLLM_ROUTER, None),
]


async def _us_each(router: Router, requests: Iterable[Request], concurrency: int) -> float:
    before = cpu_seconds(router.pid)
    answers = require_success(await router.client.closed_loop(requests, concurrency))
    return (cpu_seconds(router.pid) - before) / len(answers) * 1e6


async def _request_costs(router: Router, words: Vocabulary) -> dict[str, float]:
    """Streamed requests with one output token."""
    text = words.text
    system = text(7900)
    await asyncio.sleep(1)
    await _us_each(router, (chat(text(20)) for _ in range(200)), 16)
    return {
        SHORT: await _us_each(router, (chat(text(20)) for _ in range(1500)), 16),
        UNSEEN: await _us_each(router, (chat(text(8000)) for _ in range(200)), 8),
        SHARED: await _us_each(router, (chat(text(100), system=system) for _ in range(300)), 8),
        IDS: await _us_each(router, (completion(random_ids(8000)) for _ in range(200)), 8),
    }


async def _costs(setup: Setup, name: str, start: routers.Start) -> dict[str, float]:
    words = Vocabulary(setup.peers.model)
    async with Rig(setup, name) as rig:
        engines = await start_workers(rig, WORKERS)
        router = await start(rig, engines)
        costs = await _request_costs(router, words)
        await set_pace(rig, engines, Pace(decode_seconds=TOKEN_SECONDS))
        streams = (chat(words.text(20), STREAM_TOKENS) for _ in range(STREAMS))
        before = cpu_seconds(router.pid)
        answers = require_success(await router.client.closed_loop(streams, STREAMS, 0.5))
        streaming_us = (cpu_seconds(router.pid) - before) * 1e6 - STREAMS * costs[SHORT]
        costs[CHUNK] = streaming_us / sum(answer.events for answer in answers)
        for tokens, count in SIZES.items() if start is routers.kvroute else ():
            chats = [chat(words.text(tokens)) for _ in range(count)]
            costs[f"{tokens} tokens"] = await _us_each(router, chats, 8)
        return costs


async def measure(setup: Setup) -> list[Row]:
    ours = await _costs(setup, "kvroute", routers.kvroute)
    theirs = {VLLM_ROUTER: await _costs(setup, "vllm-router", routers.vllm_router)}
    async with Rig(setup, "dynamo") as rig:
        frontend = await routers.dynamo_frontend(rig, WORKERS)
        theirs[DYNAMO] = await _request_costs(frontend, Vocabulary(setup.peers.model))
    ns = {tokens: ours[f"{tokens} tokens"] / tokens * 1e3 for tokens in SIZES}
    return [
        *(
            Row(what, "µs", ours[what], limit, peer=peer, peers_figure=theirs[peer][what])
            for what, peer, limit in TARGETS
        ),
        scaling("an 8k-token chat", "ns a token", ns[800], ours[UNSEEN] / 8000 * 1e3),
        scaling("a 128k-token chat", "ns a token", ns[12_800], ns[128_000]),
    ]
