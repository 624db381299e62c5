"""Serves frozen copies of a rank's cache in pages, at a bounded cost however many routers ask."""

from dataclasses import dataclass

from kvroute_common.hashing import pack_hashes
from kvroute_common.wire import HASH_BYTES, SnapshotPage, SnapshotRefused, SnapshotReply, Tier
from kvroute_sidecar.batcher import blocks_that_fit
from kvroute_sidecar.cache import RankCache

# A router loads a page of this many in a few milliseconds.
MAX_PAGE_BLOCKS = 16_384
UNUSED_SECONDS = 3.0
MAX_KEPT = 512
MAX_KEPT_BLOCKS = 2**22
# Freezing this many takes about a twentieth of a second.
FROZEN_BLOCKS_PER_SECOND = 2**21


@dataclass
class _Frozen:
    rank: int
    pages: list[SnapshotPage]
    blocks: int
    used_at: float


class Snapshots:
    def __init__(self, first_id: int) -> None:
        """Ids should differ from an earlier sidecar's, whose readers may still ask for pages."""
        self._next_id = first_id
        self._kept: dict[int, _Frozen] = {}
        self._paid_until = float("-inf")

    def first_page(self, cache: RankCache, max_payload: int, now: float) -> SnapshotReply:
        """`cache` must have just been flushed. Routers that ask at the same delta share a copy."""
        rank, version = cache.batcher.rank, (cache.batcher.epoch, cache.batcher.seq)
        for snapshot_id, frozen in self._kept.items():
            if frozen.rank == rank and (frozen.pages[0].epoch, frozen.pages[0].seq) == version:
                return self.page(snapshot_id, rank, 0, now)
        self.expire(now)
        kept_blocks = sum(frozen.blocks for frozen in self._kept.values())
        if self._paid_until > now or len(self._kept) >= MAX_KEPT or kept_blocks > MAX_KEPT_BLOCKS:
            return SnapshotRefused("busy")
        snapshot_id, self._next_id = self._next_id, self._next_id + 1
        blocks = sum(map(len, cache.mirror.held))
        # Up to a second's allowance can be saved up.
        self._paid_until = max(self._paid_until, now - 1) + blocks / FROZEN_BLOCKS_PER_SECOND
        pages = _pages(snapshot_id, cache, min(MAX_PAGE_BLOCKS, blocks_that_fit(max_payload)))
        self._kept[snapshot_id] = _Frozen(rank, pages, blocks, now)
        return pages[0]

    def page(self, snapshot_id: int, rank: int, page: int, now: float) -> SnapshotReply:
        frozen = self._kept.get(snapshot_id)
        if frozen is None or frozen.rank != rank or page >= len(frozen.pages):
            return SnapshotRefused("expired")
        frozen.used_at = now
        return frozen.pages[page]

    def expire(self, now: float) -> None:
        self._kept = {
            snapshot_id: frozen
            for snapshot_id, frozen in self._kept.items()
            if now - frozen.used_at < UNUSED_SECONDS
        }


def _pages(snapshot_id: int, cache: RankCache, page_blocks: int) -> list[SnapshotPage]:
    step = page_blocks * HASH_BYTES
    parts = [
        (tier, packed[offset : offset + step])
        for tier, packed in zip(Tier, map(pack_hashes, cache.mirror.held), strict=True)
        for offset in range(0, len(packed), step)
    ] or [(Tier.DEVICE, b"")]
    epoch, seq = cache.batcher.epoch, cache.batcher.seq
    return [
        SnapshotPage(snapshot_id, epoch, seq, page, len(parts), tier, blocks)
        for page, (tier, blocks) in enumerate(parts)
    ]
