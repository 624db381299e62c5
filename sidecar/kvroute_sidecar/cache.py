"""Applies one rank's batches, in order, to its mirror and its batcher."""

import logging
import sys
from collections.abc import Callable

import msgspec

from kvroute_common.hashing import TOKEN_BYTES, chain, unpack_hashes
from kvroute_common.wire import Tier
from kvroute_sidecar import regroup
from kvroute_sidecar.batcher import Batcher
from kvroute_sidecar.events import Batch, Counts, EngineHash, MalformedError, Removed, Stored
from kvroute_sidecar.mirror import MAX_BLOCKS, UNLOADED, Mirror, Nodes
from kvroute_sidecar.regroup import Regrouper, Run

log = logging.getLogger(__name__)

Decoder = Callable[[bytes, Counts], Batch]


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


class RankCache:
    def __init__(self, batcher: Batcher, decode: Decoder, counts: Counts) -> None:
        self.batcher = batcher
        self.mirror = Mirror()
        self.layout = Layout()
        # Whether every event since the cache was last empty has been applied.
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
        self._decode = decode
        self._counts = counts

    def apply(self, payload: bytes) -> None:
        try:
            events, rank = self._decode(payload, self._counts)
        except MalformedError as error:
            self._counts["undecodable_batches"] += 1
            self.undecodable = True
            self.doubt(str(error))
            return
        self.undecodable = False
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
            else:
                self._empty()
                self.complete = True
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
        self.mirror.doubt()
        self.batcher.clear()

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
        self.mirror.doubt()
        self.batcher.clear()
        self.complete = True
        self.layout = Layout()
        self._adapter_loads, self._unloaded = {}, {}

    def begin(self) -> None:
        """The engine's first batch comes next, so nothing from before is of use."""
        self.restart()
        self._empty()

    def save(self) -> bytes:
        mirror = self.mirror
        return msgspec.msgpack.encode(
            _Saved(self.complete, self.layout, mirror.nodes, mirror.doubted, self._regrouper.runs)
        )

    def restore(self, saved: bytes) -> None:
        state = msgspec.msgpack.decode(saved, type=_Saved)
        self.complete, self.layout = state.complete, state.layout
        self.mirror = Mirror(state.nodes, state.doubted)
        self._regrouper = Regrouper(state.runs)
        self.batcher.clear()
        for tier in Tier:
            self.batcher.store(tier, list(self.mirror.held[tier]))

    def _empty(self) -> None:
        self.mirror, self._regrouper = Mirror(), Regrouper()
        self.batcher.clear()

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
            blocks = self._regrouper.store(event) if regrouped else event
            if blocks is None:
                self._counts["orphan_blocks"] += len(event.hashes)
            else:
                self._store(blocks, event.adapter and sys.intern(event.adapter))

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
            self.batcher.remove(tier, self.mirror.remove(tier, event.hashes, event.tier is None))
