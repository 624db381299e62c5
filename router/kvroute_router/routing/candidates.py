"""What a policy sees: for one request, an array per figure with an entry per candidate."""

from typing import TYPE_CHECKING

import numpy as np

from kvroute_router.routing.request import RouteRequest
from kvroute_router.workers import loads
from kvroute_router.workers.candidate_set import CandidateSet
from kvroute_router.workers.loads import Floats

if TYPE_CHECKING:
    from kvroute_router.routing.core import RoutingCore


def _joined(parts: list[Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Candidates:
    """Read-only. Figures are in tokens unless named otherwise, and zero where none is known."""

    def __init__(
        self, request: RouteRequest, group: CandidateSet, core: "RoutingCore", now: float
    ) -> None:
        self.request = request
        self.group = group
        self.prompt_tokens = request.prompt_tokens
        self._core = core
        fleet, pending = core.fleet, core.in_flight.pending
        self.now = now
        self._loads = fleet.loads.values.take(group.slots, axis=1)
        self._likely_blocks: list[tuple[int, bytes, Floats]] = []
        reported_parts, likely_parts, offset = [], [], 0
        self._has_tiers, self._reached_blocks = False, []
        for layout in group.layouts:
            hashes = request.hashes(layout.block_size, group.adapter)
            reported, likely, reached = layout.match(fleet.index, fleet.guesses, hashes)
            for target, depth in pending.matching(hashes) if pending else ():
                member = group.position.get(target, -1) - offset
                if 0 <= member < len(likely) and depth > likely[member]:
                    likely[member] = depth
            offset += len(likely)
            self._likely_blocks.append((layout.block_size, hashes, likely))
            self._reached_blocks.append(likely if reached is None else np.maximum(reached, likely))
            self._has_tiers |= reached is not None
            reported_parts.append(reported * layout.block_size)
            likely_parts.append(likely * layout.block_size)
        # The prefix that each engine has reported and still holds on the device.
        self.cached_tokens = _joined(reported_parts)
        # That, plus promised blocks, lower tiers at a discount, and guesses from history.
        self.reusable_tokens = _joined(likely_parts)
        self.uncached_tokens = self.prompt_tokens - self.reusable_tokens

    def __len__(self) -> int:
        return len(self.group)

    @property
    def skipped_tokens(self) -> Floats:
        """`reusable_tokens` with lower tiers in full: the prefix that need not be computed."""
        if not self._has_tiers:
            return self.reusable_tokens
        sizes = [block_size for block_size, _, _ in self._likely_blocks]
        return _joined(
            [each * size for each, size in zip(self._reached_blocks, sizes, strict=True)]
        )

    @property
    def tokens_per_pair(self) -> float:
        """What attending from one token to an earlier one costs, as learned from first tokens."""
        return self._core.latency.tokens_per_pair

    @property
    def usual_dearness(self) -> float:
        """What the pool's average token costs with its attention, as an evicted one will again."""
        return 1 + self.tokens_per_pair * self._core.latency.usual_depth

    @property
    def attention_tokens(self) -> Floats:
        """What attention adds to the prefill of `uncached_tokens`."""
        return self.tokens_per_pair * (self.prompt_tokens**2 - self.skipped_tokens**2) / 2

    @property
    def queued_depth(self) -> Floats:
        """The earlier tokens that each token of dispatched prefill attends to, on average."""
        tokens = np.maximum(self._figure(loads.PREFILL_TOKENS), 1)
        return self._figure(loads.PREFILL_PAIRS) / tokens

    @property
    def copy_tokens(self) -> Floats:
        """The tokens that a candidate would newly store, each divided by its popularity.

        A prefix that is hot enough to be worth spreading counts below zero.
        """
        return _joined(
            [
                self._core.popularity.copy_blocks(hashes, likely, self.now) * block_size
                for block_size, hashes, likely in self._likely_blocks
            ]
        )

    @property
    def is_due_a_copy(self) -> bool:
        """Whether the best match is a prefix of many conversations, which more workers may have."""
        for block_size, hashes, likely in self._likely_blocks:
            if self._core.forks.is_due_a_copy(hashes, likely.tolist(), block_size):
                return True
        return False

    @property
    def fullness(self) -> Floats:
        """0 for an empty cache, 2/3 for a full one, and up to 1 the faster it turns over."""
        return self._figure(loads.FULLNESS)

    @property
    def evicted_return_chance(self) -> Floats:
        """The chance that the blocks which it would evict next are wanted again."""
        return self._figure(loads.EVICTED_RETURN_CHANCE)

    @property
    def evicted_return_rate(self) -> Floats:
        """The share of those blocks that return in a second."""
        return self._figure(loads.EVICTED_RETURN_RATE)

    @property
    def dispatched_prefill_tokens(self) -> Floats:
        """Prefill that has reached the engine and has not yet given a first token."""
        return self._figure(loads.PREFILL_TOKENS) + self._figure(loads.OUTSIDE_PREFILL_TOKENS)

    @property
    def remaining_prefill_tokens(self) -> Floats:
        """That, less what the engine should have computed by now."""
        left = loads.prefill_left(self._loads, self.now)
        return left + self._figure(loads.OUTSIDE_PREFILL_TOKENS)

    @property
    def unseen_prefill_tokens(self) -> Floats:
        """Prefill that other routers are likely to be sending it at this moment."""
        return self._core.unseen.unseen_tokens(self.group, self.now)

    @property
    def held_requests(self) -> Floats:
        return self._figure(loads.HELD_REQUESTS)

    @property
    def held_prefill_tokens(self) -> Floats:
        """Prefill that waits for the candidate in this router's queue."""
        return self._figure(loads.HELD_TOKENS)

    @property
    def active_requests(self) -> Floats:
        return self._figure(loads.ACTIVE_REQUESTS) + self._figure(loads.OUTSIDE_REQUESTS)

    @property
    def active_context_tokens(self) -> Floats:
        return self._figure(loads.CONTEXT_TOKENS)

    @property
    def waiting_requests(self) -> Floats:
        """The engine's own queue, with what this router has sent since the engine reported it."""
        return self._figure(loads.WAITING_REQUESTS) + self._figure(loads.SENT_SINCE_REPORT)

    @property
    def kv_usage(self) -> Floats:
        """The share of the cache that running requests hold, as the engine reports it."""
        return self._figure(loads.KV_USAGE)

    @property
    def capacity_tokens(self) -> Floats:
        return self._figure(loads.CAPACITY_TOKENS)

    @property
    def slowness(self) -> Floats:
        """Prefill time as a multiple of the pool's average."""
        return self._figure(loads.SLOWNESS)

    @property
    def last_dispatch(self) -> Floats:
        """Rises with every request that this router sends; 0 for a candidate that has had none."""
        return self._figure(loads.LAST_DISPATCH)

    def load_columns(self) -> list[list[float]]:
        """Each candidate's figures, in the order that `loads` numbers them."""
        columns: list[list[float]] = self._loads.T.tolist()
        return columns

    def _figure(self, figure: int) -> Floats:
        row: Floats = self._loads[figure]
        return row
