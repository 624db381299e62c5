"""Prompts whose blocks no events will name. Every router remembers where they were sent."""

from collections import deque

import msgspec

from kvroute_common import wire
from kvroute_common.wire import Name, Rank
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target

# Each is told once. One that is lost costs its conversation a turn, if another router gets that.
MAX_UNSHARED_BYTES = 4 * 2**20
# Half a million tokens in blocks of 16, and well within a message.
MAX_SHARE_BYTES = 256 * 2**10
ENTRY_OVERHEAD_BYTES = 64


class SharedChain(msgspec.Struct, frozen=True, array_like=True):
    worker: Name
    rank: Rank
    hashes: bytes

    def __post_init__(self) -> None:
        wire.check_packed(self.hashes)

    @property
    def size_bytes(self) -> int:
        return len(self.hashes) + len(self.worker) + ENTRY_OVERHEAD_BYTES


class Chains:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._unshared: deque[SharedChain] = deque()
        self._unshared_bytes = 0

    def __bool__(self) -> bool:
        """Whether some are still to be shared."""
        return bool(self._unshared)

    def add(self, target: Target, hashes: bytes, now: float) -> None:
        if not hashes or target.is_removed:
            return
        self._fleet.remember(target, hashes, now, is_chain=True)
        self._unshared.append(SharedChain(target.worker.id, target.rank, hashes[:MAX_SHARE_BYTES]))
        self._unshared_bytes += self._unshared[-1].size_bytes
        while self._unshared_bytes > MAX_UNSHARED_BYTES:
            self._take()

    def share(self) -> list[SharedChain]:
        shared: list[SharedChain] = []
        room = MAX_SHARE_BYTES
        while self._unshared and (not shared or self._unshared[0].size_bytes <= room):
            shared.append(self._take())
            room -= shared[-1].size_bytes
        return shared

    def merge(self, shared: list[SharedChain], now: float) -> None:
        for chain in shared:
            if target := self._fleet.target(chain.worker, chain.rank):
                self._fleet.remember(target, chain.hashes, now, is_chain=True)

    def _take(self) -> SharedChain:
        self._unshared_bytes -= self._unshared[0].size_bytes
        return self._unshared.popleft()
