"""Applies one rank's batches, in order, to its mirror and its batcher."""

import logging
import sys
from collections import defaultdict, deque
from itertools import takewhile

import msgspec

from kvroute_common.hashing import TOKEN_BYTES, chain, unpack_hashes
from kvroute_common.wire import Tier
from kvroute_sidecar import regroup
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.events import (
    Counts,
    Decoder,
    EngineHash,
    MalformedError,
    Removed,
    Sized,
    Stored,
)
from kvroute_sidecar.mirror import MAX_BLOCKS, UNLOADED, Mirror, Nodes
from kvroute_sidecar.offload import LowerTier
from kvroute_sidecar.regroup import Regrouper, Run

log = logging.getLogger(__name__)

# Unreadable events are a problem once this many of the latest batches had one.
ODD_BATCHES, LATEST_BATCHES = 3, 50


class Layout(msgspec.Struct, frozen=True):
    """The group of layers that is mirrored, and its page size. Zero until the first store."""

    group: int | None = None
    reach: int = 0
    page_size: int = 0


class _Saved(msgspec.Struct):
    complete: bool
    layout: Layout
    nodes: Nodes
    doubted: Nodes
    runs: dict[int, Run]
    lower: dict[Tier, LowerTier] = {}
    host_blocks: int = 0


class RankCache:
    def __init__(self, batcher: Batcher, decode: Decoder, counts: Counts) -> None:
        self.batcher = batcher
        self.mirror = Mirror()
        self.layout = Layout()
        # Whether every event since the device's cache was last empty has been applied.
        self.complete = True
        # The engine's number for this rank, once known, and the one that its events carry.
        self.engine_rank: int | None = None
        self.wrong_rank: int | None = None
        self.undecodable = False
        self.saw_other_groups = False
        self._regrouper = Regrouper()
        # The engine's latest number for each adapter, and the last one that it has unloaded.
        self._adapter_loads: dict[str, int] = {}
        self._unloaded: dict[str, int] = {}
        self._lower = defaultdict[Tier, LowerTier](LowerTier)
        self._host_blocks = 0
        self._were_odd = deque[bool](maxlen=LATEST_BATCHES)
        self._decode = decode
        self._counts = counts

    @property
    def host_capacity_blocks(self) -> int:
        lower = self._lower.get(Tier.HOST)
        return self._host_blocks or (lower.peak_blocks if lower else 0)

    @property
    def is_often_unreadable(self) -> bool:
        return sum(self._were_odd) >= ODD_BATCHES

    def apply(self, payload: bytes) -> None:
        try:
            events, rank, unreadable = self._decode(payload, self._counts)
        except MalformedError as error:
            self._counts["undecodable_batches"] += 1
            self.undecodable = True
            self.doubt(str(error))
            return
        self.undecodable = False
        self._counts["unreadable_events"] += unreadable
        self._were_odd.append(unreadable > 0)
        expected = None in (rank, self.engine_rank) or rank == self.engine_rank
        self.wrong_rank = None if expected else rank
        if not expected:
            self._counts["wrong_rank_batches"] += 1
            self.doubt(f"a batch came from rank {rank}")
            return
        for event in events:
            if isinstance(event, Stored):
                self._on_stored(event)
            elif isinstance(event, Removed):
                self._on_removed(event)
            elif isinstance(event, Sized):
                self._host_blocks = event.host_blocks
            else:
                self._on_cleared(event.keeps_lower_tiers)
        if len(self.mirror.nodes) > MAX_BLOCKS:
            self._empty()
            self.doubt(f"it has more than {MAX_BLOCKS} blocks")

    def doubt(self, cause: str) -> None:
        """Events were missed, and any block may have gone."""
        if self.complete:
            log.warning(
                "the view of %s rank %d is incomplete: %s; relearning from later events",
                self.batcher.worker,
                self.batcher.rank,
                cause,
            )
        self.complete = False
        self._claim_nothing()

    def on_adapter_changed(self, adapter: str, is_unloaded: bool) -> None:
        """The engine keeps its blocks, and its events would not tell them from a later load's.

        vLLM uses them again if the same path is loaded. Their first new child then revives them.
        """
        if is_unloaded and (load := self._adapter_loads.pop(adapter, None)):
            self._unloaded[adapter] = load
        for tier, lost in self.mirror.doubt_adapter(adapter).items():
            self.batcher.remove(tier, lost)

    def restart(self) -> None:
        """The engine is a new process. The old one's hashes stay known until `begin`."""
        self._claim_nothing()
        self._lower.clear()
        self.complete = True
        self.layout, self._host_blocks = Layout(), 0
        self._adapter_loads, self._unloaded = {}, {}

    def begin(self) -> None:
        """The engine's first batch comes next, so nothing from before is of use."""
        self.restart()
        self._empty()

    def save(self) -> bytes:
        blocks = self.mirror.nodes, self.mirror.doubted, self._regrouper.runs
        return msgspec.msgpack.encode(
            _Saved(self.complete, self.layout, *blocks, dict(self._lower), self._host_blocks)
        )

    def restore(self, saved: bytes) -> None:
        state = msgspec.msgpack.decode(saved, type=_Saved)
        self.complete, self.layout = state.complete, state.layout
        self.mirror = Mirror(state.nodes, state.doubted)
        self._regrouper = Regrouper(state.runs)
        self._lower, self._host_blocks = defaultdict(LowerTier, state.lower), state.host_blocks
        self.batcher.clear()
        for tier in Tier:
            self.batcher.store(tier, list(self.mirror.held[tier]))

    def _claim_nothing(self) -> None:
        self.mirror.doubt()
        self.batcher.clear()
        for lower in self._lower.values():
            lower.survivors.clear()
            lower.chunks.implied.clear()

    def _empty(self) -> None:
        self.mirror, self._regrouper = Mirror(), Regrouper()
        self._claim_nothing()

    def _on_cleared(self, keeps_lower_tiers: bool) -> None:
        self.complete = True
        if not (keeps_lower_tiers and any(self.mirror.held[Tier.HOST :])):
            self._empty()
            return
        self._regrouper = Regrouper()
        self._remove(Tier.DEVICE, self.mirror.in_tier(Tier.DEVICE), every_copy=True)
        for tier in (Tier.HOST, Tier.DISK):
            self._lower[tier].survivors = set(self.mirror.in_tier(tier))

    def _is_followed(self, group: int | None) -> bool:
        return group is None or self.layout.group in (None, group)

    def _on_stored(self, event: Stored) -> None:
        if event.adapter and event.adapter_load:
            if event.adapter_load <= self._unloaded.get(event.adapter, 0):
                return  # A request that has outlived its adapter.
            self._adapter_loads[event.adapter] = event.adapter_load
        whole = len(event.tokens) == len(event.hashes) * event.block_size * TOKEN_BYTES
        if whole and event.tokens and event.tier is Tier.DEVICE:
            self._learn_layout(event)
        page_size = self.layout.page_size or event.block_size
        if not event.reach or not self._is_followed(event.group):
            self._counts["other_group_events"] += 1
            self.saw_other_groups = True
        elif event.tokens and not whole:
            # Some blocks were skipped, and nothing says which.
            self._counts["ambiguous_events"] += 1
        elif event.tokens and event.block_size < page_size:
            self._counts["partial_blocks"] += len(event.hashes)
        elif event.hashes:
            if event.block_size != page_size:
                event = event._replace(tokens=b"")
            regrouped = self.layout.page_size in regroup.PAGE_SIZES
            blocks = self._regrouper.store(event, self.mirror.find) if regrouped else event
            if blocks is None:
                self._counts["orphan_blocks"] += len(event.hashes)
            else:
                store = self._store if event.tier is Tier.DEVICE else self._offload
                store(blocks, event.adapter and sys.intern(event.adapter))

    def _learn_layout(self, event: Stored) -> None:
        """Follows the group that reaches furthest, at the largest page size that it has sent."""
        known = self.layout
        larger = self._is_followed(event.group) and event.block_size > known.page_size
        if event.reach > known.reach or (event.reach and larger):
            if known.page_size:
                self._empty()
            self.layout = Layout(event.group, event.reach, event.block_size)

    def _store(self, event: Stored, adapter: str | None) -> None:
        mirror, tier = self.mirror, event.tier
        parent = None if event.parent is None else mirror.find(event.parent)
        if not event.tokens or (parent is None and event.parent is not None):
            self._store_known(tier, event.hashes)
            return
        if (adapter or not self.complete) and tier is Tier.DEVICE:
            self.batcher.store(tier, mirror.revive(event.parent, adapter))
        ours = chain(event.tokens, event.block_size, parent.ours if parent else event.seed)
        blocks = zip(event.hashes, unpack_hashes(ours), strict=True)
        self.batcher.store(tier, mirror.store(tier, event.parent, blocks, adapter))

    def _offload(self, event: Stored, adapter: str | None) -> None:
        mirror, tier, hashes = self.mirror, event.tier, event.hashes
        lower = self._lower[tier]
        # Chunks that overlap share their first blocks, but never their last.
        if not lower.survivors.isdisjoint(hashes[-1:] if event.tokens else hashes):
            gone, lower.survivors = list(lower.survivors), set()
            self._remove(tier, lower.chunks.remove(gone))
            self._remove(tier, gone, every_copy=True)
        if event.tokens:
            # Such an event can leave out the salt and media, so what the device said comes first.
            known = len(list(takewhile(mirror.find, hashes)))
            self._store_known(tier, hashes[:known])
            if tokens := event.tokens[known * event.block_size * TOKEN_BYTES :]:
                parent = hashes[known - 1] if known else event.parent
                rest = event._replace(hashes=hashes[known:], parent=parent, tokens=tokens)
                self._store(rest, adapter)
        else:
            implied, mistaken = lower.chunks.store(hashes, mirror)
            self._store_known(tier, hashes + implied)
            self._remove(tier, mistaken)
        lower.peak_blocks = max(lower.peak_blocks, len(mirror.held[tier]))

    def _store_known(self, tier: Tier, hashes: list[EngineHash]) -> None:
        """A block with no known place is left out: at the root, it would match falsely."""
        for engine_hash in hashes:
            if (node := self.mirror.find(engine_hash)) and node.adapter != UNLOADED:
                gained = self.mirror.store(
                    tier, node.parent, [(engine_hash, node.ours)], node.adapter
                )
                self.batcher.store(tier, gained)
            else:
                self._counts["orphan_blocks"] += 1

    def _on_removed(self, event: Removed) -> None:
        if not self._is_followed(event.group):
            self._counts["other_group_events"] += 1
            return
        if self.layout.page_size in regroup.PAGE_SIZES:
            event = self._regrouper.remove(event)
        for tier in Tier if event.tier is None else (event.tier,):
            self._remove(tier, event.hashes, every_copy=event.tier is None)
            if lower := self._lower.get(tier):
                implied = lower.chunks.remove(event.hashes)
                self._remove(tier, implied)
                named = lower.survivors.intersection(event.hashes + implied)
                lower.survivors -= {each for each in named if not self.mirror.holds(tier, each)}

    def _remove(self, tier: Tier, hashes: list[EngineHash], every_copy: bool = False) -> None:
        self.batcher.remove(tier, self.mirror.remove(tier, hashes, every_copy))
