"""Blocks that a target will hold soon, because a request that has them is on its way there."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from kvroute_common.wire import HASH_BYTES
from kvroute_router.workers.worker import Target


@dataclass(eq=False, slots=True)
class PendingBlocks:
    """Blocks `first` to `end` of a prompt. `hashes` has every `stride`th one, and the last."""

    target: Target
    first: int
    end: int
    hashes: bytes
    stride: int = 1
    last_hash: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.last_hash = self.hashes[-HASH_BYTES:]

    def sampled(self, most: int) -> "PendingBlocks":
        """A small copy for other routers, which underestimates a match by less than a stride."""
        stride = (self.end - self.first) // most + 1
        if stride == 1:
            return self
        picked = memoryview(self.hashes).cast("Q")[:-1:stride].tobytes()
        return PendingBlocks(self.target, self.first, self.end, picked + self.last_hash, stride)

    def depth_shared_with(self, prompt: memoryview) -> int:
        """Given that the first block matches. Equal hashes mean equal prefixes, so it bisects."""
        samples = memoryview(self.hashes).cast("Q")
        matching, differing, depth = 0, len(samples), self.first + 1
        while differing - matching > 1:
            middle = (matching + differing) // 2
            position = min(self.first + middle * self.stride, self.end - 1)
            if position < len(prompt) and prompt[position] == samples[middle]:
                matching, depth = middle, position + 1
            else:
                differing = middle
        return depth


# Those that start with the same block, for each target and stride, in the order of their hashes.
_Siblings = dict[tuple[Target, int], list[PendingBlocks]]
_hashes_of = attrgetter("hashes")


class PendingIndex:
    """Keyed by where each promise starts and its first hash, so a lookup meets only siblings.

    Thousands of those can share a system prompt. In sorted order, the one that shares the most
    with a prompt is next to where the prompt would go.
    """

    def __init__(self) -> None:
        self._by_start: dict[int, dict[int, _Siblings]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_start)

    def add(self, promise: PendingBlocks) -> None:
        siblings = self._by_start.setdefault(promise.first, {}).setdefault(_first_hash(promise), {})
        insort(siblings.setdefault((promise.target, promise.stride), []), promise, key=_hashes_of)

    def remove(self, promise: PendingBlocks) -> None:
        by_hash, first_hash = self._by_start[promise.first], _first_hash(promise)
        siblings, key = by_hash[first_hash], (promise.target, promise.stride)
        line = siblings[key]
        del line[line.index(promise, bisect_left(line, promise.hashes, key=_hashes_of))]
        if not line:
            del siblings[key]
        if not siblings:
            del by_hash[first_hash]
        if not by_hash:
            del self._by_start[promise.first]

    def matching(self, hashes: bytes) -> Iterator[tuple[Target, int]]:
        """Targets that were promised part of this prompt, and how many of its blocks."""
        prompt = memoryview(hashes).cast("Q")
        block_count = len(prompt)
        for first, by_hash in self._by_start.items():
            if first < block_count and (siblings := by_hash.get(prompt[first])):
                for (target, stride), line in siblings.items():
                    if len(line) > 2:
                        at = bisect_left(line, prompt[first::stride].tobytes(), key=_hashes_of)
                        line = line[max(0, at - 1) : at + 1]
                    for promise in line:
                        yield target, promise.depth_shared_with(prompt)


def _first_hash(promise: PendingBlocks) -> int:
    return int.from_bytes(promise.hashes[:HASH_BYTES], "little")
