"""The prefill that other routers start just as this one chooses, before it can hear of it.

In a burst, every replica would take the same idle worker. So each has its own part of the pool, and
expects the others' unseen prefill on the rest. Without bursts that is nothing, and changes nothing.
"""

import math
from collections.abc import Iterable

import numpy as np

from kvroute_router.base.recent import RecentSum
from kvroute_router.workers.candidate_set import CandidateSet
from kvroute_router.workers.loads import Floats

# Prefill that is heard of this soon after a choice was probably on its way during it.
BLIND_SECONDS = 0.005
# Less would only break ties, and so keep a quiet router's requests off most of the caches.
NEGLIGIBLE_TOKENS = 256


class UnseenPrefill:
    def __init__(self) -> None:
        self._seat, self._router_count = 0, 1
        self._dispatched_at = -math.inf
        self._dispatches = RecentSum()
        self._unseen_tokens = RecentSum()

    def take_seat(self, router_id: str, other_ids: Iterable[str]) -> None:
        ids = sorted([router_id, *other_ids])
        self._seat, self._router_count = ids.index(router_id), len(ids)

    def on_dispatch(self, now: float) -> None:
        self._dispatched_at = now
        self._dispatches.add(1, now)

    def on_others_prefill(self, tokens: int, now: float) -> None:
        if now - self._dispatched_at <= BLIND_SECONDS:
            self._unseen_tokens.add(tokens, now)

    def unseen_tokens(self, group: CandidateSet, now: float) -> Floats:
        if self._router_count > 1:
            # The extra dispatch lets the figure fade while this router is idle.
            per_choice = self._unseen_tokens.value(now) / (self._dispatches.value(now) + 1)
            per_target = per_choice / (len(group) * (1 - 1 / self._router_count))
            if per_target > NEGLIGIBLE_TOKENS:
                return per_target * (1 - self._own_shares(group))
        return np.zeros(len(group))

    def _own_shares(self, group: CandidateSet) -> Floats:
        """The pool is cut into equal runs, so a target on a cut is partly two routers'."""
        run, places = len(group) / self._router_count, group.places_by_name
        start = self._seat * run
        overlap = np.minimum(places + 1.0, start + run) - np.maximum(places, start)
        shares: Floats = np.maximum(overlap, 0)
        return shares
