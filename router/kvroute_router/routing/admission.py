"""Whether a request may go now. A policy says only where."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from kvroute_common.status import CONVERSATIONAL_CHANCE
from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.room_line import RoomLine
from kvroute_router.routing.state.cache_use import CacheUse
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.workers.worker import Target

if TYPE_CHECKING:
    from kvroute_router.routing.chooser import Plan

Mask = NDArray[np.bool_]


class Admission(Protocol):
    """No method changes any state."""

    def eligible(self, candidates: Candidates) -> Mask | None:
        """Those with room for the request; None means all. With none, it waits for room."""

    def must_wait(self, request: RouteRequest, plan: "Plan", now: float) -> bool: ...

    def is_blocked(self, target: Target, now: float) -> bool:
        """A cheap sign that those who wait for this target would be told to wait again."""


class Saturation:
    """Holds a request while its worker has more than `limit_tokens` of prefill left."""

    def __init__(self, latency: LatencyModel, limit_tokens: int) -> None:
        self._latency = latency
        self._limit_tokens = limit_tokens

    def eligible(self, candidates: Candidates) -> Mask | None:
        return None

    def must_wait(self, request: RouteRequest, plan: "Plan", now: float) -> bool:
        return self.is_blocked(plan.prefiller.target, now)

    def is_blocked(self, target: Target, now: float) -> bool:
        if target.is_removed or target.worker.state != "ready":
            return False
        return self._latency.has_more_left(target, self._limit_tokens, now)


class Room(Saturation):
    """Also holds a cold request while that saves others more time than it costs.

    For each second that it waits, the blocks that it would evict stay a second longer. Some return
    in that second and are spared a prefill, which would have stalled every request on the worker.
    So nobody waits where returns are rare, prefill is cheap, or the workers have little to do.
    """

    # A request with no more than this share uncached is warm: waiting would only lose its cache.
    warm_share = 1 / 3
    # A second of prefill also keeps the requests that it stalls in the cache for longer.
    stall_weight = 3.0
    # Even on an idle worker it stalls the one who returned, and those who arrive meanwhile.
    arriving_requests = 2
    # A large batch shows that requests are small beside the cache, not that misses are dear.
    most_stalled_requests = 10
    # Waiting helps because it also puts off a conversation's later turns. Where conversations are
    # shorter than five turns, new ones arrive all the same, so only the dearest prefills wait.
    long_conversation_chance = 0.8
    dear_seconds = 3.0
    # A prefill that is both quicker than this and a smaller share of the cache never waits.
    small_seconds = 1.0
    small_share = 1 / 32

    def __init__(
        self, latency: LatencyModel, limit_tokens: int, use: CacheUse, line: RoomLine
    ) -> None:
        super().__init__(latency, limit_tokens)
        self._use = use
        self._line = line

    def eligible(self, candidates: Candidates) -> Mask | None:
        per_token, prompt_tokens = self._latency.seconds_per_token, candidates.prompt_tokens
        small = min(self.small_seconds / per_token, self.small_share * self._use.mean_cache_tokens)
        if prompt_tokens <= small or self._use.return_chance < CONVERSATIONAL_CHANCE:
            return None
        uncached = candidates.uncached_tokens
        fewest = float(uncached.min())
        if fewest <= max(small, self.warm_share * prompt_tokens):
            return None
        # By its own count, a worker would get prefills just when its sessions are all due back.
        running = float(candidates.active_requests.mean())
        stalled = min(running + self.arriving_requests, self.most_stalled_requests)
        seconds = per_token * (uncached + candidates.attention_tokens)
        is_brief = self._use.next_turn_chance < self.long_conversation_chance
        if is_brief and seconds.min() < self.dear_seconds:
            return None
        harm = self.stall_weight * seconds * candidates.evicted_return_rate * stalled
        return harm < self._line.allowance(candidates.request, fewest, candidates.now)
