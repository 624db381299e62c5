"""One rank's cache: how many copies of each block each tier holds.

The mirror may hold less than the engine, but never more. Its methods return the blocks, by our
hashes, that a tier gained or lost: only a first copy and a last one count.
"""

from collections.abc import Iterable
from itertools import islice

import msgspec

from kvroute_common.wire import Tier
from kvroute_sidecar.events import EngineHash

MAX_BLOCKS = 2**22
# Blocks from earlier gaps are forgotten beyond this many, oldest first.
MAX_DOUBTED = 2**17
# Offload events, and children, can name a block shortly after its last copy has gone.
RETIRED_PER_GENERATION = 4096

# In place of an adapter's name, on the blocks that it left behind.
UNLOADED = ""

_COPY_BITS = 20
_COPY_MASK = 2**_COPY_BITS - 1


class Node(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """`copies` has a bit field for each tier, which keeps a block to one small object."""

    ours: int
    parent: EngineHash | None
    copies: int = 0
    adapter: str | None = None


Nodes = dict[EngineHash, Node]


class Mirror:
    def __init__(self, nodes: Nodes | None = None, doubted: Nodes | None = None) -> None:
        self.nodes = nodes or {}
        # Held before a gap. An engine never announces a hot prefix twice, so these are the only
        # way to place its later children.
        self.doubted = doubted or {}
        self._retired: Nodes = {}
        self._retired_earlier: Nodes = {}
        # Several engine hashes can share one of ours, as when a hash also covers the next token.
        self.held: tuple[dict[int, int], ...] = tuple({} for _ in Tier)
        for tier, held in enumerate(self.held):
            for node in self.nodes.values():
                if node.copies >> tier * _COPY_BITS & _COPY_MASK:
                    held[node.ours] = held.get(node.ours, 0) + 1

    def find(self, engine_hash: EngineHash) -> Node | None:
        """A block that is held, or once was."""
        return (
            self.nodes.get(engine_hash)
            or self.doubted.get(engine_hash)
            or self._retired.get(engine_hash)
            or self._retired_earlier.get(engine_hash)
        )

    def holds(self, tier: Tier, engine_hash: EngineHash) -> bool:
        node = self.nodes.get(engine_hash)
        return node is not None and bool(node.copies >> tier * _COPY_BITS & _COPY_MASK)

    def in_tier(self, tier: Tier) -> list[EngineHash]:
        mask = _COPY_MASK << tier * _COPY_BITS
        return [engine_hash for engine_hash, node in self.nodes.items() if node.copies & mask]

    def ancestors(self, engine_hash: EngineHash, count: int) -> list[EngineHash]:
        """Up to that many of the known blocks above one, nearest first."""
        found: list[EngineHash] = []
        node = self.find(engine_hash)
        while len(found) < count and node and (parent := node.parent) is not None:
            if node := self.find(parent):
                found.append(parent)
        return found

    def store(
        self,
        tier: Tier,
        parent: EngineHash | None,
        chain: Iterable[tuple[EngineHash, int]],
        adapter: str | None = None,
    ) -> list[int]:
        """Adds a copy of each block in a chain of (engine hash, our hash) below `parent`."""
        nodes, doubted, held, gained = self.nodes, self.doubted, self.held[tier], []
        one = 1 << tier * _COPY_BITS
        mask = one * _COPY_MASK
        for engine_hash, ours in chain:
            node = nodes.get(engine_hash)
            if node is None:
                node = nodes[engine_hash] = Node(ours, parent, 0, adapter)
                if doubted:
                    doubted.pop(engine_hash, None)
            copies = node.copies & mask
            if not copies:
                holders = held[node.ours] = held.get(node.ours, 0) + 1
                if holders == 1:
                    gained.append(node.ours)
            if copies != mask:
                node.copies += one
            parent = engine_hash
        return gained

    def remove(self, tier: Tier, hashes: Iterable[EngineHash], every_copy: bool) -> list[int]:
        nodes, held, retired, lost = self.nodes, self.held[tier], self._retired, []
        one = 1 << tier * _COPY_BITS
        mask = one * _COPY_MASK
        for engine_hash in hashes:
            node = nodes.get(engine_hash)
            if node is None:
                if tier is Tier.DEVICE and engine_hash in self.doubted:
                    retired[engine_hash] = self.doubted.pop(engine_hash)
                continue
            copies = node.copies & mask
            if not copies:
                continue
            node.copies -= copies if every_copy else one
            if node.copies & mask:
                continue
            if holders := held.pop(node.ours) - 1:
                held[node.ours] = holders
            else:
                lost.append(node.ours)
            if not node.copies:
                retired[engine_hash] = nodes.pop(engine_hash)
        if len(retired) >= RETIRED_PER_GENERATION:
            self._retired, self._retired_earlier = {}, retired
        return lost

    def revive(self, engine_hash: EngineHash | None, adapter: str | None = None) -> list[int]:
        """Holds a block and its ancestors on the device, where a new child proves they are."""
        gained = []
        while engine_hash is not None and (node := self.find(engine_hash)):
            if node.copies & _COPY_MASK:
                break
            gained += self.store(Tier.DEVICE, node.parent, [(engine_hash, node.ours)], adapter)
            engine_hash = node.parent
        return gained

    def doubt_adapter(self, adapter: str) -> dict[Tier, list[int]]:
        """Holds none of its blocks from now on, but remembers where each belongs."""
        its = {key: node for key, node in self.nodes.items() if node.adapter == adapter}
        lost = {tier: self.remove(tier, its, every_copy=True) for tier in Tier}
        for node in its.values():
            node.adapter = UNLOADED
        self._remember(its)
        return lost

    def doubt(self) -> None:
        """Holds nothing from now on, but remembers where each block belongs."""
        for node in self.nodes.values():
            node.copies = 0
        self._remember(self.nodes)
        self.nodes = {}
        self.held = tuple({} for _ in Tier)

    def _remember(self, nodes: Nodes) -> None:
        excess = max(0, len(self.doubted) - MAX_DOUBTED)
        for engine_hash in list(islice(self.doubted, excess)):
            del self.doubted[engine_hash]
        self.doubted |= nodes
