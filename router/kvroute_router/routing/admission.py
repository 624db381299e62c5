"""Whether a request may go now. A policy says only where."""

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.workers.worker import Target

if TYPE_CHECKING:
    from kvroute_router.routing.chooser import Plan

Mask = NDArray[np.bool_]


class Admission(Protocol):
    """No method changes any state."""

    def eligible(self, candidates: Candidates) -> Mask | None:
        """Those that the policy may choose from. None, or a mask with none, means all."""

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
