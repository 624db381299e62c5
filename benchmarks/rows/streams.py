"""Thousands of slow streams, all open on one router at once."""

import asyncio
from typing import NamedTuple

from benchmarks.report import Row, scaling
from benchmarks.rig import routers
from benchmarks.rig.load import Answer, Vocabulary, chat
from benchmarks.rig.processes import MIB, Rig, Setup, cpu_seconds, memory_bytes
from benchmarks.rig.workers import Pace, set_pace, start_workers, total_stats

STREAMS, WORKERS = 5000, 4
PROMPT_TOKENS, OUTPUT_TOKENS, TOKEN_SECONDS, BURST = 200, 16, 1.0, 100


class Costs(NamedTuple):
    complete: int
    peak_mib: float
    kib_per_stream: float
    cpu_ms_per_stream: float


async def _costs(setup: Setup, streams: int) -> Costs:
    words = Vocabulary(setup.peers.model)
    requests = [chat(words.text(PROMPT_TOKENS), OUTPUT_TOKENS) for _ in range(streams)]
    async with Rig(setup, f"{streams}-streams") as rig:
        engines = await start_workers(rig, WORKERS)
        router = await routers.kvroute(rig, engines)
        await set_pace(rig, engines, Pace(decode_seconds=TOKEN_SECONDS, holds_streams_open=True))
        idle_bytes, before = memory_bytes(router.pid), cpu_seconds(router.pid)
        sent: list[asyncio.Task[Answer]] = []

        async def all_are_open() -> bool:
            return (await total_stats(rig, engines)).active_requests == len(sent)

        for start in range(0, streams, BURST):
            burst = requests[start : start + BURST]
            sent += [asyncio.create_task(router.client.send(request)) for request in burst]
            await rig.until(all_are_open, f"{len(sent)} streams to be open at once")
        open_bytes = memory_bytes(router.pid)
        await set_pace(rig, engines, Pace(decode_seconds=TOKEN_SECONDS))
        answers = await asyncio.gather(*sent)
        seconds, peak_bytes = cpu_seconds(router.pid) - before, memory_bytes(router.pid, "VmHWM")
    complete = sum(not each.failure and each.events == OUTPUT_TOKENS for each in answers)
    kib_per_stream = (open_bytes - idle_bytes) / streams / 1024
    return Costs(complete, peak_bytes / MIB, kib_per_stream, seconds / streams * 1e3)


async def measure(setup: Setup) -> list[Row]:
    tenth, full = await _costs(setup, STREAMS // 10), await _costs(setup, STREAMS)
    return [
        Row("5,000 open streams: complete", "streams", full.complete, STREAMS, at_least=True),
        Row("5,000 open streams: router's peak memory", "MiB", full.peak_mib, 400),
        scaling("open streams, memory", "KiB a stream", tenth.kib_per_stream, full.kib_per_stream),
        scaling(
            "open streams, CPU", "ms a stream", tenth.cpu_ms_per_stream, full.cpu_ms_per_stream
        ),
    ]
