"""The index in plain Python: the fallback without a compiler, and the oracle for the native one."""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from operator import xor

import numpy as np
from numpy.typing import NDArray

from kvroute_common.hashing import unpack_hashes

SWEEP_BLOCKS = 2048


@dataclass(slots=True)
class _Holder:
    number: int
    blocks: set[int] = field(default_factory=set)
    xor: int = 0


class PythonIndex:
    def __init__(self) -> None:
        self._masks: dict[int, int] = {}  # Bit n of a block's mask says that holder n has it.
        self._open: dict[int, _Holder] = {}
        self._open_mask = 0
        self._closed: deque[_Holder] = deque()
        self._free_numbers: list[int] = []
        self._numbers_issued = 0

    def open(self) -> int:
        if self._free_numbers:
            number = heapq.heappop(self._free_numbers)
        else:
            number = self._numbers_issued
            self._numbers_issued += 1
        self._open[number] = _Holder(number)
        self._open_mask |= 1 << number
        return number

    def close(self, holder: int, /) -> None:
        self._closed.append(self._holder(holder))
        del self._open[holder]
        self._open_mask ^= 1 << holder

    def sweep(self) -> bool:
        budget = SWEEP_BLOCKS
        while self._closed and budget:
            holder = self._closed[0]
            blocks = [holder.blocks.pop() for _ in range(min(budget, len(holder.blocks)))]
            self._toggle(holder.number, blocks)
            budget -= len(blocks)
            if not holder.blocks:
                heapq.heappush(self._free_numbers, self._closed.popleft().number)
        return bool(self._closed)

    def store(self, holder: int, hashes: bytes, /) -> None:
        held = self._holder(holder)
        self._change(held, set(_unpack(hashes)) - held.blocks)

    def remove(self, holder: int, hashes: bytes, /) -> None:
        held = self._holder(holder)
        self._change(held, held.blocks.intersection(_unpack(hashes)))

    def digest(self, holder: int, /) -> tuple[int, int]:
        held = self._holder(holder)
        return len(held.blocks), held.xor

    def match(self, hashes: bytes, /) -> NDArray[np.int32]:
        depths = np.zeros(self._numbers_issued, np.int32)
        live, depth = self._open_mask, 0
        # Neighbouring blocks mostly have the same holders, so groupby keeps the loop in C.
        for mask, run in groupby(map(self._masks.get, _unpack(hashes))):
            if gone := live & ~(mask or 0):
                if depth:
                    depths[self._members(gone)] = depth
                live ^= gone
            if not live:
                return depths
            depth += len(list(run))
        depths[self._members(live)] = depth
        return depths

    def __len__(self) -> int:
        return len(self._masks)

    def _holder(self, number: int) -> _Holder:
        if number not in self._open:
            raise ValueError(f"holder {number} is not open")
        return self._open[number]

    def _change(self, holder: _Holder, blocks: set[int]) -> None:
        holder.blocks ^= blocks
        holder.xor = reduce(xor, blocks, holder.xor)
        self._toggle(holder.number, blocks)

    def _toggle(self, number: int, blocks: Iterable[int]) -> None:
        masks, bit = self._masks, 1 << number
        before, after = 0, bit
        for block in blocks:
            mask = masks.get(block, 0)
            if mask != before:  # Blocks share one mask object where they can.
                before, after = mask, mask ^ bit
            if after:
                masks[block] = after
            else:
                del masks[block]

    def _members(self, mask: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(mask.to_bytes((self._numbers_issued + 7) // 8, "little"), np.uint8)
        return np.unpackbits(packed, count=self._numbers_issued, bitorder="little").view(np.bool_)


def _unpack(hashes: bytes) -> list[int]:
    if len(hashes) % 8:
        raise ValueError("hashes must be a whole number of 8-byte values")
    return unpack_hashes(hashes)
