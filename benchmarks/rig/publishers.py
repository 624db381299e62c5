"""A large pool's sidecars, played by one process on a real NATS."""

import asyncio
import itertools
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence

import numpy as np

from benchmarks.rig.load import MODEL
from benchmarks.rig.routers import POOL
from benchmarks.rig.workers import BLOCK_SIZE
from kvroute_common import wire
from kvroute_common.bus import Bus
from kvroute_common.subjects import Subjects
from kvroute_sidecar.snapshots import MAX_PAGE_BLOCKS

SUBJECTS = Subjects(POOL)
PAGE_BYTES = MAX_PAGE_BLOCKS * wire.HASH_BYTES
RUN_BLOCKS = 256


async def paced(count: int, per_second: float) -> AsyncIterator[int]:
    started = time.monotonic()
    for number in range(count):
        await asyncio.sleep(max(0, started + number / per_second - time.monotonic()))
        yield number


def _xor(hashes: bytes) -> int:
    return int(np.bitwise_xor.reduce(np.frombuffer(hashes, np.uint64)))


class Publisher:
    """One worker with a full cache, which evicts its oldest blocks for new ones."""

    def __init__(self, name: str, url: str, blocks: int) -> None:
        self.name, self._url = name, f"{url}/as/{name}"
        self.subject = SUBJECTS.worker(name)
        runs = range(-(-blocks // RUN_BLOCKS))
        self._runs = deque(random.randbytes(RUN_BLOCKS * wire.HASH_BYTES) for _ in runs)
        self.blocks = len(runs) * RUN_BLOCKS
        self._xor, self._seq = _xor(b"".join(self._runs)), 0
        self._frozen, self._frozen_seq = b"", 0
        self.snapshots_served = 0

    def heartbeat(self) -> bytes:
        digest = wire.TierDigest(wire.Tier.DEVICE, self.blocks, self._xor)
        load = wire.Load(running_requests=0, waiting_requests=0, kv_usage=0.0)
        rank = wire.RankState(0, 1, self._seq, (digest,), capacity_blocks=self.blocks, load=load)
        return wire.encode(
            wire.Heartbeat(
                self.name, self._url, "vllm", (rank,), models=(MODEL,), block_size=BLOCK_SIZE
            )
        )

    def turn_over(self, blocks: int) -> bytes:
        """A delta that removes `blocks` blocks, at most RUN_BLOCKS, and stores as many."""
        oldest, size = self._runs.popleft(), blocks * wire.HASH_BYTES
        removed = oldest[:size]
        stored = random.randbytes(len(removed))
        self._runs.append(oldest[size:] + stored)
        self._xor ^= _xor(removed + stored)
        self._seq += 1
        return wire.encode(wire.Delta(self.name, 0, 1, self._seq, removed=removed, stored=stored))

    def snapshot_page(self, request: bytes) -> bytes:
        page = wire.decode_snapshot_request(request).page
        if page == 0:
            self._frozen, self._frozen_seq = b"".join(self._runs), self._seq
        blocks = self._frozen[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
        pages = -(-len(self._frozen) // PAGE_BYTES)
        if page == pages - 1:
            self._frozen = b""
            self.snapshots_served += 1
        return wire.encode(wire.SnapshotPage(1, 1, self._frozen_seq, page, pages, blocks=blocks))


class Publishers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.members: list[Publisher] = []

    async def add(self, joining: Sequence[Publisher]) -> None:
        for member in joining:
            await self._bus.serve(SUBJECTS.snapshot(member.name), member.snapshot_page)
        self.members += joining

    async def drop(self, member: Publisher) -> None:
        self.members.remove(member)
        await self._bus.publish(member.subject, wire.encode(wire.Goodbye(member.name)))

    async def send_heartbeats(self) -> None:
        """For ever, spread evenly over each period as those of real sidecars are."""
        while True:
            members = list(self.members)
            period = asyncio.create_task(asyncio.sleep(wire.HEARTBEAT_SECONDS))
            async for number in paced(len(members), len(members) / wire.HEARTBEAT_SECONDS):
                if (member := members[number]) in self.members:
                    await self._bus.publish(member.subject, member.heartbeat())
            await period

    async def turn_over(self, messages: int, per_second: float, blocks_each_way: int) -> None:
        members = itertools.cycle(self.members)
        async for _ in paced(messages, per_second):
            member = next(members)
            await self._bus.publish(member.subject, member.turn_over(blocks_each_way))
