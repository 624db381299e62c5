"""How many recent requests contained each block, in fixed memory.

Popularity only falls along a chain, so it is kept for a sample of depths, and taking the running
minimum along a prompt hides most collisions between blocks that share a counter.
"""

import math
from bisect import bisect_right
from functools import lru_cache

import numpy as np

from kvroute_common.wire import HASH_BYTES
from kvroute_router.workers.loads import Floats

HALF_LIFE_SECONDS = 10.0
COUNTERS = 2**19
# Past this many uses, so many later requests share a new copy that its prefill is worth paying for:
# the price falls below zero, towards minus REBATE.
HOT_USES = 10.0
REBATE = 1 / 8
# New counts are scaled up instead of old ones down, until the scale grows this many doublings.
RESCALE_AFTER_HALF_LIVES = 20
# Block counts at which a prompt is sampled: each of the first few, then 15% apart.
SAMPLED_DEPTHS = np.unique(np.geomspace(1, 2**24, 120).astype(np.intp))
_DEPTHS = SAMPLED_DEPTHS.tolist()
_SAMPLED_POSITIONS = SAMPLED_DEPTHS - 1


class Popularity:
    def __init__(self) -> None:
        self._counters = np.zeros(COUNTERS, np.float32)
        self._scaled_from: float | None = None

    def record(self, hashes: bytes, now: float) -> None:
        if self._scaled_from is None:
            self._scaled_from = now
        elif now - self._scaled_from > RESCALE_AFTER_HALF_LIVES * HALF_LIFE_SECONDS:
            self._counters *= self._fade(now)
            self._scaled_from = now
        self._counters[_counter_numbers(hashes)] += 1 / self._fade(now)

    def copy_blocks(self, hashes: bytes, held_blocks: Floats, now: float) -> Floats:
        """For each depth held: the sum, over the blocks beyond it, of 1 / max(1, earlier uses).

        Less a rebate for blocks that are hot.
        """
        block_count = len(hashes) // HASH_BYTES
        counts, fade = self._counters[_counter_numbers(hashes)].tolist(), self._fade(now)
        # Blocks up to each edge cost this much less than their number. Most prompts have few.
        edges, savings, uses = [0], [0.0], math.inf
        for number, count in enumerate(counts):
            if (uses := min(uses, count * fade)) <= 1:
                break
            # A sample speaks for the blocks since the one before it; the last also for the tail.
            edge = block_count if number == len(counts) - 1 else _DEPTHS[number]
            price = min(1 / uses, (1 + REBATE * HOT_USES) / uses - REBATE)
            savings.append(savings[-1] + (edge - edges[-1]) * (1 - price))
            edges.append(edge)
        lacking = block_count - held_blocks
        if min(held_blocks.tolist()) >= edges[-1]:
            return lacking
        return lacking - (savings[-1] - np.interp(held_blocks, edges, savings))

    def _fade(self, now: float) -> float:
        since = now if self._scaled_from is None else self._scaled_from
        return math.exp2((since - now) / HALF_LIFE_SECONDS)


# A prompt is scored and then at once recorded.
@lru_cache(maxsize=1)
def _counter_numbers(hashes: bytes) -> np.typing.NDArray[np.int64]:
    blocks = np.frombuffer(hashes, np.int64)
    return blocks[_SAMPLED_POSITIONS[: bisect_right(_DEPTHS, len(blocks))]] & (COUNTERS - 1)
