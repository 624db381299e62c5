"""One router as a real Envoy's endpoint picker and as a proxy, in turn. Envoy's CPU is left out."""

import random
from collections.abc import Iterable, Sequence

from benchmarks.report import Row
from benchmarks.rig import envoy, routers
from benchmarks.rig.load import (
    Client,
    Request,
    Vocabulary,
    chat,
    completion,
    random_ids,
    require_success,
)
from benchmarks.rig.processes import Rig, Setup, cpu_seconds
from benchmarks.rig.workers import Engine, Pace, set_pace, start_workers, total_stats
from benchmarks.rows.cost import CHUNK, SHORT

WORKERS, CACHE_BLOCKS = 4, 1024
STREAMS, STREAM_TOKENS, TOKEN_SECONDS = 50, 100, 0.025
# The documents fill three quarters of the pool's cache, so no one worker holds them all.
DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS, QUESTIONS = 48, 1024, 64, 600
HITS = "Hit rate on shared documents"


async def _figures(
    rig: Rig, engines: Sequence[Engine], pid: int, client: Client, words: Vocabulary
) -> dict[str, float]:
    async def spent_us(requests: Iterable[Request], concurrency: int) -> tuple[float, int]:
        before = cpu_seconds(pid)
        answers = require_success(await client.closed_loop(requests, concurrency))
        return (cpu_seconds(pid) - before) * 1e6, sum(answer.events for answer in answers)

    await set_pace(rig, engines, Pace())
    await spent_us((chat(words.text(20)) for _ in range(100)), 16)
    short_us = (await spent_us((chat(words.text(20)) for _ in range(500)), 16))[0] / 500
    await set_pace(rig, engines, Pace(decode_seconds=TOKEN_SECONDS))
    streams = (chat(words.text(20), STREAM_TOKENS) for _ in range(STREAMS))
    streaming_us, chunks = await spent_us(streams, STREAMS)

    await set_pace(rig, engines, Pace(prefill_seconds=22e-6, decode_seconds=TOKEN_SECONDS))
    documents = [random_ids(DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    asked = random.Random(1).choices(documents, k=QUESTIONS)
    before = await total_stats(rig, engines)
    await spent_us((completion(each + random_ids(QUESTION_TOKENS), 2) for each in asked), 4)
    after = await total_stats(rig, engines)
    hits, prompt = after.hit_tokens - before.hit_tokens, after.prompt_tokens - before.prompt_tokens
    return {
        SHORT: short_us,
        CHUNK: (streaming_us - STREAMS * short_us) / chunks,
        HITS: 100 * hits / prompt,
    }


async def measure(setup: Setup) -> list[Row]:
    words = Vocabulary(setup.peers.model)
    async with Rig(setup, "picker") as rig:
        engines = await start_workers(rig, WORKERS, CACHE_BLOCKS)
        port, picker_port = rig.free_port(), rig.free_port()
        router = await routers.kvroute(rig, engines, flags=("--picker-port", picker_port))
        rig.spawn("envoy", *envoy.command(port, picker_port))
        gateway = Client(rig.http, f"http://127.0.0.1:{port}")
        await rig.until(gateway.serves, "Envoy's first answer")
        proxy = await _figures(rig, engines, router.pid, router.client, words)
        picker = await _figures(rig, engines, router.pid, gateway, words)
    within_two_points = 1 - 2 / proxy[HITS]
    return [
        Row(f"{what}, as a picker", unit, picker[what], limit, what == HITS, "proxy", proxy[what])
        for what, unit, limit in (
            (SHORT, "µs", None),
            (CHUNK, "µs", None),
            (HITS, "%", within_two_points),
        )
    ]
