"""Fills in what vLLM leaves unsaid about its lower tiers. An object serves one rank's tier."""

from math import gcd

import msgspec

from kvroute_common.wire import Tier
from kvroute_sidecar.events import EngineHash
from kvroute_sidecar.mirror import Mirror

# A longer chunk is not recognised.
MAX_CHUNK_BLOCKS = 1024


class Chunks(msgspec.Struct):
    """Finds the blocks behind stores that have no tokens.

    Such a store names only the last block of a chunk, and nothing gives a chunk's size. Chunks
    tile a prompt from its start, so the size divides the distance between any two named blocks.
    It is believed once one store names two that lie exactly that far apart on the device, as when
    a prompt has just been computed and offloaded. Blocks from two stores may do so by chance.
    """

    size: int = 0
    is_believed: bool = False
    # By each named block, the others that are credited with it. Empty once `size` is 1.
    implied: dict[EngineHash, list[EngineHash]] = {}

    def store(
        self, named: list[EngineHash], mirror: Mirror
    ) -> tuple[list[EngineHash], list[EngineHash]]:
        """The unnamed blocks that gain a copy, and those that lose one credited by mistake."""
        gained: list[EngineHash] = []
        lost: list[EngineHash] = []
        if self.size == 1:
            return gained, lost
        before = self.size, self.is_believed
        new = [each for each in named if each not in self.implied and mirror.find(each)]
        self.implied |= {each: [] for each in new}
        together = set(new)
        for each in new:
            self._measure(each, together, mirror)
        count = self.size - 1 if self.is_believed else 0
        for each in new if (self.size, self.is_believed) == before else self.implied:
            old, self.implied[each] = self.implied[each], mirror.ancestors(each, count)
            gained += self.implied[each][len(old) :]
            lost += old[len(self.implied[each]) :]
        if self.size == 1:
            self.implied = {}
        return gained, lost

    def remove(self, named: list[EngineHash]) -> list[EngineHash]:
        """The unnamed blocks that go with these."""
        return [block for each in named for block in self.implied.pop(each, ())]

    def _measure(self, named: EngineHash, together: set[EngineHash], mirror: Mirror) -> None:
        last = named
        for distance in range(1, (self.size or MAX_CHUNK_BLOCKS) + 1):
            if (node := mirror.find(last)) is None:
                return
            if node.parent is None or node.parent in self.implied:
                self.size = gcd(self.size, distance)
                if node.parent is not None and node.parent in together and distance == self.size:
                    self.is_believed |= all(
                        mirror.holds(Tier.DEVICE, each) for each in (named, node.parent)
                    )
                return
            last = node.parent


class LowerTier(msgspec.Struct):
    chunks: Chunks = msgspec.field(default_factory=Chunks)
    # Blocks held since before the device was reset. The event does not say whether this tier was
    # emptied too, but an engine that still had one of them would not store it again.
    survivors: set[EngineHash] = set()
    # The most blocks that it has held, which is its capacity once it has been full.
    peak_blocks: int = 0
