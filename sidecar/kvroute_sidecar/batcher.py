"""Merges one rank's changes into numbered deltas, and keeps the digest of what they add up to."""

from collections.abc import Iterable
from functools import reduce
from itertools import islice
from math import inf
from operator import xor

from kvroute_common.hashing import pack_hashes
from kvroute_common.wire import HASH_BYTES, Delta, Tier, TierDigest

# A router applies this many in about a millisecond.
MAX_BLOCKS = 8192
# Room for a message's other fields, the worker's name included.
ENVELOPE_BYTES = 1536


def blocks_that_fit(max_payload: int) -> int:
    return max(1, (max_payload - ENVELOPE_BYTES) // HASH_BYTES)


class Batcher:
    """Expects each block's stores and removals to alternate, as the mirror's do.

    A store and a removal within one window then cancel out, in either order, so a delta never
    names a block twice and the order within it does not matter.
    """

    def __init__(self, worker: str, rank: int, epoch: int, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self.worker, self.rank, self.epoch = worker, rank, epoch
        self.seq = 0
        self.max_blocks = MAX_BLOCKS
        self._tier = Tier.DEVICE
        self._cleared = False
        self._stored: set[int] = set()
        self._removed: set[int] = set()
        self._ready: list[Delta] = []
        self._digests: dict[Tier, TierDigest] = {}
        self._flushed_at = -inf

    def limit_bytes(self, max_payload: int) -> None:
        self.max_blocks = min(MAX_BLOCKS, blocks_that_fit(max_payload))

    def store(self, tier: Tier, blocks: list[int]) -> None:
        self._add(tier, blocks, self._stored, self._removed)

    def remove(self, tier: Tier, blocks: list[int]) -> None:
        self._add(tier, blocks, self._removed, self._stored)

    def clear(self) -> None:
        self._stored.clear()
        self._removed.clear()
        self._cleared = bool(self._digests)

    @property
    def due_at(self) -> float:
        """A window after the last flush, so the first change after a quiet spell goes at once."""
        if self._ready:
            return -inf
        pending = self._cleared or self._stored or self._removed
        return self._flushed_at + self._window_seconds if pending else inf

    @property
    def digests(self) -> tuple[TierDigest, ...]:
        """The cache after delta `seq`."""
        return tuple(self._digests[tier] for tier in sorted(self._digests))

    def flush(self, now: float) -> list[Delta]:
        self._seal()
        deltas, self._ready = self._ready, []
        if deltas:
            self._flushed_at = now
        return deltas

    def _add(self, tier: Tier, blocks: list[int], into: set[int], opposite: set[int]) -> None:
        if not blocks:
            return
        if tier is not self._tier:
            if self._stored or self._removed:
                self._seal()
            self._tier = tier
        cancelled = opposite.intersection(blocks)
        into.update(blocks)
        into -= cancelled
        opposite -= cancelled
        if len(into) + len(opposite) >= self.max_blocks:
            self._seal()

    def _seal(self) -> None:
        removed, stored = iter(self._removed), iter(self._stored)
        while True:
            some_removed = list(islice(removed, self.max_blocks))
            some_stored = list(islice(stored, self.max_blocks - len(some_removed)))
            if not (self._cleared or some_removed or some_stored):
                break
            self._account(some_removed, some_stored)
            self.seq += 1
            packed = pack_hashes(some_removed), pack_hashes(some_stored)
            self._ready.append(
                Delta(
                    self.worker, self.rank, self.epoch, self.seq, self._tier, self._cleared, *packed
                )
            )
            self._cleared = False
        self._stored.clear()
        self._removed.clear()

    def _account(self, removed: list[int], stored: list[int]) -> None:
        if self._cleared:
            self._digests.clear()
        before = self._digests.pop(self._tier, TierDigest(self._tier, 0, 0))
        if blocks := before.blocks + len(stored) - len(removed):
            checksum = _xor(stored, _xor(removed, before.xor))
            self._digests[self._tier] = TierDigest(self._tier, blocks, checksum)


def _xor(hashes: Iterable[int], start: int) -> int:
    return reduce(xor, hashes, start)
