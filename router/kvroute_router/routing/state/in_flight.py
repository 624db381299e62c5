"""The books that leases write to: load, promises, timers and what is learned from requests."""

import heapq
import logging
from collections.abc import Callable
from itertools import count

from kvroute_router.routing.health.self_check import SelfCheck
from kvroute_router.routing.health.traffic import Traffic
from kvroute_router.routing.policies import Policy
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.routing.state.bindings import Bindings
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.routing.state.pending_blocks import PendingBlocks, PendingIndex
from kvroute_router.routing.state.unseen_prefill import UnseenPrefill
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target

log = logging.getLogger(__name__)

AtTime = Callable[[float], None]

RESPONSE_LIFETIME_SECONDS = 24 * 3600.0


class Ledger:
    def __init__(self, fleet: Fleet, policy: Policy, settings: RoutingSettings) -> None:
        self.fleet = fleet
        self.metrics = fleet.metrics
        self.policy = policy
        self.promises = PendingIndex()
        self.speed = LatencyModel(fleet.loads, settings.learn_speed)
        self.traffic = Traffic()
        self.contention = UnseenPrefill()
        self.self_check = SelfCheck(fleet.metrics)
        self.sessions = Bindings(settings.session_seconds)
        self.responses = Bindings(RESPONSE_LIFETIME_SECONDS)
        self.open_leases = 0
        self.loaded_targets: dict[Target, None] = {}
        # This router's own promises, with what to call when the engine reports the last block.
        self.awaited: dict[Target, dict[PendingBlocks, AtTime]] = {}
        # Whether other routers have yet to hear of a change.
        self.has_news = False
        self.on_prefill_released: AtTime = lambda now: None
        self._timers: list[tuple[float, int, AtTime]] = []
        self._timer_numbers = count()
        self._has_policy_failed = False

    def tell_policy(
        self, hook: Callable[[Target, bytes], None], target: Target, hashes: bytes
    ) -> None:
        try:
            hook(target, hashes)
        except Exception as error:
            self.on_policy_failure(error)

    def on_policy_failure(self, error: Exception) -> None:
        """A policy can be a user's code, and no fault in it may cost a request."""
        if not self._has_policy_failed:
            self._has_policy_failed = True
            log.error("the policy failed; what it cannot price goes by load", exc_info=error)

    def charge(self, target: Target, requests: int, prefill: int, context: int) -> None:
        """Negative amounts release."""
        target.own_requests += requests
        target.own_prefill_tokens += prefill
        target.own_context_tokens += context
        self.fleet.loads.add(target.slot, requests, prefill, context)
        if requests or prefill:
            self.has_news = True
            self.open_leases += requests
            if target.own_requests:
                self.loaded_targets[target] = None
            else:
                del self.loaded_targets[target]

    def promise(self, promise: PendingBlocks, on_reported: AtTime) -> None:
        self.promises.add(promise)
        self.awaited.setdefault(promise.target, {})[promise] = on_reported

    def withdraw(self, promise: PendingBlocks) -> None:
        self.promises.remove(promise)
        awaited = self.awaited[promise.target]
        del awaited[promise]
        if not awaited:
            del self.awaited[promise.target]
        self.has_news = True

    def on_stored(self, target: Target, hashes: bytes, now: float) -> None:
        if awaited := self.awaited.get(target):
            for on_reported in [call for p, call in awaited.items() if p.last_hash in hashes]:
                on_reported(now)

    def at(self, time: float, call: AtTime) -> None:
        heapq.heappush(self._timers, (time, next(self._timer_numbers), call))

    def run_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2](now)
