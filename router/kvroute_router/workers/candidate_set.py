"""The targets that could take one kind of request, laid out for matching in arrays."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvroute_common.wire import HASH_BYTES, Tier
from kvroute_router.index import BlockIndex
from kvroute_router.workers.loads import Floats
from kvroute_router.workers.worker import Target, Worker

Ints = NDArray[np.intp]

MAX_SUBSETS = 8

# The part of a block's prefill that is saved by loading it from a lower tier, attention
# apart, which is saved whole. Over PCIe, an 8B model's token loads in 3 µs and is computed in 22.
TIER_CREDIT = {Tier.HOST: 0.85, Tier.DISK: 0.25}


class Match(NamedTuple):
    """Per member, in blocks."""

    # On the device, by its own report.
    reported: Floats
    # What it is likely to reuse, with lower tiers at a discount.
    likely: Floats
    # How far its tiers reach together; None if no member has a lower one.
    reached: Ints | None


class _Holders(NamedTuple):
    positions: Ints
    holders: Ints


def _holders(targets: Sequence[Target], holder_of: Callable[[Target], int | None]) -> _Holders:
    pairs = [(position, holder_of(target)) for position, target in enumerate(targets)]
    found = np.array([pair for pair in pairs if pair[1] is not None], np.intp).reshape(-1, 2)
    return _Holders(found[:, 0].copy(), found[:, 1].copy())


class Layout:
    """The members of a group that share a block size, and so a prompt's hashes."""

    def __init__(self, block_size: int, members: Sequence[Target]) -> None:
        self.block_size = block_size
        self._device = np.array([t.copy.holders[Tier.DEVICE] for t in members], np.intp)
        tiers = [(self._tier(members, tier), credit) for tier, credit in TIER_CREDIT.items()]
        self._lower_tiers = [(tier, credit) for tier, credit in tiers if len(tier.positions)]
        self._histories = (
            [self._generation(members, 0), self._generation(members, 1)]
            if any(target.history for target in members)
            else []
        )

    @staticmethod
    def _tier(members: Sequence[Target], tier: Tier) -> _Holders:
        return _holders(members, lambda target: target.copy.holders.get(tier))

    @staticmethod
    def _generation(members: Sequence[Target], age: int) -> _Holders:
        return _holders(members, lambda t: t.history.holders[age] if t.history else None)

    def match(self, index: BlockIndex, guesses: BlockIndex, hashes: bytes) -> Match:
        reported = index.match(hashes)[self._device].astype(np.float64)
        likely = reported.copy()
        reached = self._credit_lower_tiers(index, hashes, likely) if self._lower_tiers else None
        if self._histories:
            depths = guesses.match(hashes)
            for positions, holders in self._histories:
                likely[positions] = np.maximum(likely[positions], depths[holders])
        return Match(reported, likely, reached)

    def _credit_lower_tiers(self, index: BlockIndex, hashes: bytes, likely: Floats) -> Ints:
        """A lower tier carries on from where the tier above it ends."""
        reached = likely.astype(np.intp)
        for (positions, holders), credit in self._lower_tiers:
            starts = reached[positions]
            for start in np.unique(starts).tolist():
                here = starts == start
                further = index.match(hashes[start * HASH_BYTES :])[holders[here]]
                reached[positions[here]] += further
                likely[positions[here]] += credit * further
        return reached


class CandidateSet:
    """Targets are ordered by block size, so the layouts' results join end to end."""

    def __init__(self, targets: Sequence[Target], adapter: str | None) -> None:
        self.targets = sorted(targets, key=lambda target: target.worker.block_size)
        self.adapter = adapter
        self.workers = dict.fromkeys(target.worker for target in self.targets)
        self.shortest_context = min((w.context_tokens for w in self.workers), default=np.inf)
        self._subsets: dict[frozenset[Worker], CandidateSet] = {}
        self.slots = np.array([target.slot for target in self.targets], np.intp)
        self.position = {target: position for position, target in enumerate(self.targets)}
        sizes = [target.worker.block_size for target in self.targets]
        self.layouts = [
            Layout(size, [target for target in self.targets if target.worker.block_size == size])
            for size in sorted(set(sizes))
        ]

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def places_by_name(self) -> Ints:
        """Each target's place in an order that every router agrees on."""
        ordered = sorted(self.targets, key=lambda target: (target.worker.id, target.rank))
        return np.argsort([self.position[target] for target in ordered])

    def where(self, keep: Callable[[Target], bool]) -> "CandidateSet":
        return CandidateSet([target for target in self.targets if keep(target)], self.adapter)

    def without(self, workers: Iterable[Worker]) -> "CandidateSet":
        """Remembered, since the same workers are left out for one request after another."""
        left_out = frozenset(self.workers.keys() & workers)
        if not left_out:
            return self
        if left_out not in self._subsets:
            if len(self._subsets) >= MAX_SUBSETS:
                self._subsets.clear()
            self._subsets[left_out] = self.where(lambda target: target.worker not in left_out)
        return self._subsets[left_out]
