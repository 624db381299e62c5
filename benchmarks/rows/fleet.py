"""The real router with 1,024 workers and 20 million blocks: ingest, stalls and upkeep."""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple

from benchmarks.report import Row, scaling
from benchmarks.rig import routers
from benchmarks.rig.load import Request, Vocabulary, chat, completion, require_success
from benchmarks.rig.probe import observe
from benchmarks.rig.processes import MIB, BenchmarkError, Rig, Setup, cpu_seconds, memory_bytes
from benchmarks.rig.publishers import RUN_BLOCKS, Publisher, Publishers
from benchmarks.rig.workers import start_workers
from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import parse_servers

WORKERS, BLOCKS, LARGE_WORKER_BLOCKS, LONG_PROMPT_TOKENS = 1024, 20_000_000, 1_000_000, 128_000
MESSAGES_PER_SECOND, SECONDS = 2000, 4
SMALL_DELTA_BLOCKS = 8
SETTLE_SECONDS = 1.5


class Costs(NamedTuple):
    stalls_ms: dict[str, float]
    admin_stall_ms: float
    snapshot_ns: float
    ingest_ns: float
    small_delta_us: float
    short_request_us: float
    idle_share: float
    memory_mib: float


class Trial:
    def __init__(self, rig: Rig, router: routers.Router, probe_port: int, pool: Publishers) -> None:
        self._rig, self._router, self._probe_port, self._pool = rig, router, probe_port, pool

    async def _cpu_seconds(self, work: Awaitable[object]) -> float:
        """The pool's heartbeats are included."""
        before = cpu_seconds(self._router.pid)
        await work
        return cpu_seconds(self._router.pid) - before

    async def _stall_ms(self, work: Awaitable[object]) -> float:
        async with observe(self._probe_port, "stalls") as observed:
            await work
        return observed.longest_stall_seconds * 1e3

    async def _join(self, joining: list[Publisher]) -> None:
        await self._pool.add(joining)
        await self._rig.until(lambda: all(each.snapshots_served for each in joining), "snapshots")
        await asyncio.sleep(SETTLE_SECONDS)

    async def _drop(self, leaving: Publisher) -> None:
        await self._pool.drop(leaving)
        await asyncio.sleep(SETTLE_SECONDS)

    async def _require_in_sync(self) -> None:
        async def is_in_sync() -> bool:
            listed = await routers.listed_workers(self._rig, self._router)
            held = {each["worker"]: each["cached_blocks"] for each in listed if each["synced"]}
            return held == {each.name: each.blocks for each in self._pool.members}

        await self._rig.until(is_in_sync, "the router's index to be that of the workers")

    async def _ingest_seconds(self, per_second: int) -> float:
        """CPU per message, heartbeats included."""
        snapshots = sum(each.snapshots_served for each in self._pool.members)
        before = cpu_seconds(self._router.pid)
        await self._pool.turn_over(per_second * SECONDS, per_second, RUN_BLOCKS)
        await asyncio.sleep(SETTLE_SECONDS)
        seconds = cpu_seconds(self._router.pid) - before
        await self._require_in_sync()
        if sum(each.snapshots_served for each in self._pool.members) != snapshots:
            raise BenchmarkError("the router lost deltas, and fetched snapshots instead")
        return seconds / (per_second * SECONDS)

    async def _send(self, requests: list[Request], concurrency: int) -> None:
        require_success(await self._router.client.closed_loop(requests, concurrency))

    async def _scrape(self) -> None:
        for path in ("/metrics", "/status", "/workers"):
            await self._rig.get(self._router.admin_url + path)

    async def run(self, engine_url: str, divisor: int) -> Costs:
        names = [f"worker-{number}" for number in range(WORKERS // divisor)]
        members = [Publisher(name, engine_url, BLOCKS // WORKERS) for name in names]
        large = Publisher("large", engine_url, LARGE_WORKER_BLOCKS // divisor)
        before = cpu_seconds(self._router.pid)
        stalls = {"loading 1,024 snapshots": await self._stall_ms(self._join(members))}
        snapshot_seconds = cpu_seconds(self._router.pid) - before
        await self._require_in_sync()
        memory = memory_bytes(self._router.pid)
        stalls["loading a snapshot of 1M blocks"] = await self._stall_ms(self._join([large]))
        await self._require_in_sync()
        stalls["dropping that worker"] = await self._stall_ms(self._drop(large))
        idle_share = await self._cpu_seconds(asyncio.sleep(SECONDS)) / SECONDS
        delta_seconds = await self._ingest_seconds(MESSAGES_PER_SECOND // divisor)
        messages = MESSAGES_PER_SECOND * SECONDS
        small_deltas = self._pool.turn_over(messages, MESSAGES_PER_SECOND, SMALL_DELTA_BLOCKS)
        small_seconds = await self._cpu_seconds(small_deltas) / messages
        # Shorter than a block, since these workers would never report the prompt's blocks.
        short = [completion(" hello")] * 1500
        await self._send(short[:200], 16)
        short_seconds = await self._cpu_seconds(self._send(short, 16)) / len(short)
        words, tokens = Vocabulary(self._rig.peers.model), LONG_PROMPT_TOKENS // divisor
        long = [chat(words.text(tokens)) for _ in range(10)]
        stalls["taking 128k-token prompts"] = await self._stall_ms(self._send(long, 1))
        return Costs(
            stalls_ms=stalls,
            admin_stall_ms=await self._stall_ms(self._scrape()),
            snapshot_ns=snapshot_seconds / sum(each.blocks for each in members) * 1e9,
            ingest_ns=delta_seconds / (2 * RUN_BLOCKS) * 1e9,
            small_delta_us=small_seconds * 1e6,
            short_request_us=short_seconds * 1e6,
            idle_share=idle_share,
            memory_mib=memory / MIB,
        )


async def _costs(setup: Setup, divisor: int) -> Costs:
    async with Rig(setup, f"{WORKERS // divisor}-workers") as rig:
        (engine,) = await start_workers(rig, 1)
        nats, probe_port = rig.nats(), rig.free_port()
        router = await routers.start_router(rig, nats, 0, probe_port)
        bus = NatsBus(parse_servers(nats))
        await bus.start()
        await rig.until(lambda: bus.connected, "NATS")
        pool = Publishers(bus)
        heartbeats = asyncio.create_task(pool.send_heartbeats())
        try:
            return await Trial(rig, router, probe_port, pool).run(engine.url, divisor)
        finally:
            heartbeats.cancel()
            await bus.close()


async def measure(setup: Setup) -> list[Row]:
    tenth, full = await _costs(setup, 10), await _costs(setup, 1)
    upkeep = tenth.idle_share / (WORKERS // 10) * 1e6, full.idle_share / WORKERS * 1e6
    ingest, deltas = 1e3 / full.ingest_ns, "512 blocks a message"
    return [
        Row("Ingest through NATS", "M blocks a CPU-second", ingest, 1, at_least=True, note=deltas),
        *(Row(f"Longest stall, {what}", "ms", ms, 20) for what, ms in full.stalls_ms.items()),
        Row("1,024 workers: longest stall, admin pages", "ms", full.admin_stall_ms),
        Row("1,024 workers: router CPU per 16-block message", "µs", full.small_delta_us),
        Row("1,024 workers: router CPU per short request", "µs", full.short_request_us),
        Row("1,024 workers: idle router", "% of a core", full.idle_share * 100),
        Row("1,024 workers: router memory at 20M blocks", "MiB", full.memory_mib),
        scaling("ingest", "ns a block", tenth.ingest_ns, full.ingest_ns),
        scaling("loading snapshots", "ns a block", tenth.snapshot_ns, full.snapshot_ns),
        scaling("an idle pool", "µs a worker and second", *upkeep),
    ]
