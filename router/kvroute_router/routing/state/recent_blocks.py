"""When a cache's blocks were last used, which engines do not report.

Only a sample is followed: the blocks whose hash is below a bound. Hashes are uniform, so each of
these marks stands for the same number of blocks, and every router picks the same ones.
"""

from collections import OrderedDict

import numpy as np

# A cache of any size has about this many marks, which gives its contents to within 3%.
MARKS_PER_CACHE = 1024
# The sample gets finer only when it is this much too coarse, since that leaves gaps for a while.
COARSEST = 4
# Up to here a loop is quicker than an array.
FEW_HASH_BYTES = 512


class RecentBlocks:
    """An LRU of marks, `depth` times as deep as the cache that it follows."""

    def __init__(self, depth: float) -> None:
        self.used_at: OrderedDict[int, float] = OrderedDict()
        self.blocks_per_mark = 1.0
        self._depth = depth
        self._bound = self._limit = 0

    @property
    def fill(self) -> float:
        return len(self.used_at) / self._limit if self._limit else 0.0

    def resize(self, capacity_blocks: int) -> None:
        wanted = max(1.0, capacity_blocks / MARKS_PER_CACHE)
        if wanted > self.blocks_per_mark or wanted * COARSEST < self.blocks_per_mark:
            self.blocks_per_mark = wanted
        bound = int((2**64 - 1) // self.blocks_per_mark) - 1 if capacity_blocks else 0
        if bound < self._bound:
            self.used_at = OrderedDict(item for item in self.used_at.items() if item[0] < bound)
        self._bound = bound
        self._limit = int(self._depth * capacity_blocks / self.blocks_per_mark)
        self._trim(self._limit)

    def marks(self, hashes: bytes) -> list[int]:
        if len(hashes) <= FEW_HASH_BYTES:
            return [block for block in memoryview(hashes).cast("Q") if block < self._bound]
        blocks = np.frombuffer(hashes, np.uint64)
        marks: list[int] = blocks[blocks < self._bound].tolist()
        return marks

    def touch(self, marks: list[int], now: float) -> list[float | None]:
        """Returns when each was used before. Marks of a finer sample are left out."""
        used_at, bound = self.used_at, self._bound
        marks = [mark for mark in marks if mark < bound]
        before = [used_at.pop(mark, None) for mark in marks]
        for mark in marks:
            used_at[mark] = now
        self._trim(self._limit)
        return before

    def keep_newest(self, blocks: float) -> None:
        self._trim(int(blocks / self.blocks_per_mark))

    def _trim(self, marks: int) -> None:
        for _ in range(len(self.used_at) - marks):
            self.used_at.popitem(last=False)
