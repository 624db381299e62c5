"""The router's copy of one rank's cache, kept equal to the sidecar's by deltas and snapshots."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvroute_common.wire import Delta, RankState, SnapshotPage, SnapshotRequest, Tier
from kvroute_router.index import BlockIndex

# Past either bound the oldest waiting delta is dropped, which at worst costs another snapshot.
MAX_WAITING_BYTES = 8 * 2**20
MAX_WAITING_DELTAS = 4096


class TierHolders(dict[Tier, int]):
    """The index holders of one cache: always the device's, and a lower tier's once it is used."""

    def __init__(self, index: BlockIndex) -> None:
        super().__init__({Tier.DEVICE: index.open()})
        self._index = index

    def __missing__(self, tier: Tier) -> int:
        holder = self[tier] = self._index.open()
        return holder

    def close(self) -> None:
        while self:
            self._index.close(self.popitem()[1])


@dataclass
class _Download:
    """A snapshot loads beside the old copy, which serves until the last page is in."""

    snapshot_id: int
    holders: TierHolders
    next_page: int = 0


class CacheCopy:
    """`doubt` says why the copy may differ from the sidecar's, and is None while it is in step."""

    def __init__(self, index: BlockIndex, on_new_holders: Callable[[], None]) -> None:
        self._index = index
        self._on_new_holders = on_new_holders
        self.holders = TierHolders(index)
        self.doubt: str | None = "new"
        self._epoch: int | None = None
        self._seq = 0
        self._waiting: deque[Delta] = deque()
        self._waiting_bytes = 0
        self._download: _Download | None = None

    def block_count(self, tier: Tier = Tier.DEVICE) -> int:
        return self._index.digest(self.holders[tier])[0] if tier in self.holders else 0

    def on_delta(self, delta: Delta) -> None:
        same_epoch = delta.epoch == self._epoch
        if same_epoch and delta.seq <= self._seq:
            return
        if self.doubt is None and not (same_epoch and delta.seq == self._seq + 1):
            self.doubt = "gap" if same_epoch else "epoch"
        if self.doubt is not None:
            self._keep_for_later(delta)
        # Even after a gap, later deltas bring the copy nearer the truth until the snapshot is in.
        if same_epoch:
            self._apply(delta)

    def on_heartbeat(self, state: RankState) -> None:
        if self.doubt is not None:
            return
        if state.epoch != self._epoch:
            self.doubt = "epoch"
        elif state.seq > self._seq:
            self.doubt = "gap"
        elif state.seq == self._seq and not self._has_digests(state):
            self.doubt = "digest"

    def next_request(self, rank: int) -> SnapshotRequest:
        if self._download is None:
            return SnapshotRequest(rank)
        return SnapshotRequest(rank, self._download.snapshot_id, self._download.next_page)

    def on_page(self, page: SnapshotPage) -> bool:
        """Returns False if it is not the page that was asked for."""
        if self._download is None:
            self._download = _Download(page.snapshot_id, TierHolders(self._index))
        download = self._download
        if (page.snapshot_id, page.page) != (download.snapshot_id, download.next_page):
            return False
        if page.blocks:
            self._index.store(download.holders[page.tier], page.blocks)
        download.next_page += 1
        if download.next_page >= page.page_count:
            self._download = None
            self._adopt(download.holders, page.epoch, page.seq)
        return True

    def abandon_download(self) -> None:
        if self._download is not None:
            self._download.holders.close()
            self._download = None

    def forget(self) -> None:
        """Claims nothing until the next snapshot."""
        self._replace_holders(TierHolders(self._index))
        self._epoch, self.doubt = None, "new"

    def close(self) -> None:
        self.abandon_download()
        self.holders.close()

    def _adopt(self, holders: TierHolders, epoch: int, seq: int) -> None:
        self._replace_holders(holders)
        self._epoch, self._seq, self.doubt = epoch, seq, None
        waiting, self._waiting, self._waiting_bytes = self._waiting, deque(), 0
        for delta in sorted(waiting, key=lambda delta: delta.seq):
            if delta.epoch == epoch:
                self.on_delta(delta)

    def _apply(self, delta: Delta) -> None:
        self._seq = delta.seq
        if delta.cleared:
            self._replace_holders(TierHolders(self._index))
        if delta.tier not in self.holders:
            self._on_new_holders()
        holder = self.holders[delta.tier]
        if delta.removed:
            self._index.remove(holder, delta.removed)
        if delta.stored:
            self._index.store(holder, delta.stored)

    def _replace_holders(self, holders: TierHolders) -> None:
        self.holders.close()
        self.holders = holders
        self._on_new_holders()

    def _keep_for_later(self, delta: Delta) -> None:
        self._waiting.append(delta)
        self._waiting_bytes += len(delta.removed) + len(delta.stored)
        while self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) > MAX_WAITING_DELTAS:
            oldest = self._waiting.popleft()
            self._waiting_bytes -= len(oldest.removed) + len(oldest.stored)

    def _has_digests(self, state: RankState) -> bool:
        theirs = {each.tier: (each.blocks, each.xor) for each in state.digests if each.blocks}
        for tier, holder in self.holders.items():
            if self._index.digest(holder) != theirs.pop(tier, (0, 0)):
                return False
        return not theirs
