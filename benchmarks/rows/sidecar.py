"""A sidecar beside a mocker that runs at real speed."""

import asyncio
import itertools
import time

from benchmarks.report import Row, scaling
from benchmarks.rig import routers
from benchmarks.rig.load import MODEL, Client, completion, random_ids, require_success
from benchmarks.rig.processes import MIB, BenchmarkError, Rig, Setup, cpu_seconds, memory_bytes
from benchmarks.rig.workers import Engine

CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS, CACHE_TOKENS = 60, 2048, 200, 524_288
SECONDS = 15


async def _start_mocker(rig: Rig) -> Engine:
    port = rig.free_port()
    events, replay = (f"tcp://127.0.0.1:{rig.free_port()}" for _ in range(2))
    rig.spawn_module(
        "mocker",
        "kvroute",
        *("mocker", "--model", MODEL, "--port", port, "--events", events, "--replay", replay),
        *("--tokenizer", rig.peers.model, "--cache-tokens", CACHE_TOKENS),
    )
    await rig.until_up(f"http://127.0.0.1:{port}/health")
    return Engine(f"http://127.0.0.1:{port}", events, replay)


async def _under_load(pid: int, client: Client, clients: int) -> tuple[float, float]:
    """The sidecar's share of a core and the requests a second, once all clients have started."""
    running, sent = True, 0

    def more(_: int) -> bool:
        nonlocal sent
        sent += 1
        return running

    turns = itertools.takewhile(more, itertools.count())
    requests = (completion(random_ids(PROMPT_TOKENS), OUTPUT_TOKENS) for _ in turns)
    load = asyncio.create_task(client.closed_loop(requests, clients, ramp_seconds=4))
    await asyncio.sleep(5)
    sent = 0
    share = await _share_of_core(pid)
    running, per_second = False, sent / SECONDS
    require_success(await load)
    return share, per_second


async def _share_of_core(pid: int) -> float:
    started, before = time.monotonic(), cpu_seconds(pid)
    await asyncio.sleep(SECONDS)
    return (cpu_seconds(pid) - before) / (time.monotonic() - started)


async def measure(setup: Setup) -> list[Row]:
    async with Rig(setup, "kvroute") as rig:
        engine, nats = await _start_mocker(rig), rig.nats()
        pid = await routers.start_sidecar(rig, nats, "sidecar", engine)
        router = await routers.start_router(rig, nats, 1)
        client = Client(rig.http, engine.url)
        # Fills the cache first, so that every new block also evicts one.
        filler = (completion(random_ids(8000)) for _ in range(CACHE_TOKENS // 8000 + 1))
        require_success(await client.closed_loop(filler, 4))
        busy, per_second = await _under_load(pid, client, CLIENTS)
        light, light_per_second = await _under_load(pid, client, CLIENTS // 10)
        await asyncio.sleep(3)
        idle, peak_bytes = await _share_of_core(pid), memory_bytes(pid, "VmHWM")
        (listed,) = await routers.listed_workers(rig, router)
        if not (listed["synced"] and listed["complete"] and listed["cached_blocks"]):
            raise BenchmarkError(f"the sidecar did not keep up: {listed}")
    load = f"{per_second * PROMPT_TOKENS:,.0f} new prompt tokens a second"
    per_request = light / light_per_second * 1e3, busy / per_second * 1e3
    return [
        Row("Sidecar beside a busy mocker", "% of a core", busy * 100, 5, note=load),
        Row("Sidecar beside an idle mocker", "% of a core", idle * 100, 1),
        Row("Sidecar's peak memory", "MiB", peak_bytes / MIB, 80),
        scaling("the sidecar's load", "ms a request", *per_request),
    ]
