"""Turns a request into leases: at once, after a wait in the queue, or not at all."""

import random
from collections.abc import Callable
from typing import NamedTuple

from kvroute_router.base import refusals
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.refusals import Refusal
from kvroute_router.routing.chooser import Chooser, Plan
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.policies import Policy
from kvroute_router.routing.queue import Held, RequestQueue
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.routing.state.in_flight import Ledger
from kvroute_router.workers import loads
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target

TICK_SECONDS = 0.02
HOUSEKEEPING_SECONDS = 0.25
# Bounds on one pass over the queue, so that a long queue cannot stall the event loop.
MAX_SCORED_PER_PASS = 32
MAX_LOOKED_AT_PER_PASS = 512
# Requests whose worker is still saturated may do better elsewhere by now; a few are tried again.
MAX_SECOND_THOUGHTS_PER_PASS = 4


class Assignment(NamedTuple):
    """`lease` gives the answer. With `prefill` there is a hand-off, and both must be ended."""

    lease: Lease
    prefill: Lease | None = None


Decision = Assignment | Refusal
Ticket = Held[Decision]


class RoutingCore:
    """Counts every request that it refuses or that is withdrawn; leases count the others."""

    def __init__(
        self,
        fleet: Fleet,
        policy: Policy,
        settings: RoutingSettings | None = None,
        rng: random.Random | None = None,
    ) -> None:
        self.fleet = fleet
        self.metrics = fleet.metrics
        self.settings = settings = settings or RoutingSettings()
        self.ledger = Ledger(fleet, policy, settings)
        self.queue = RequestQueue[Decision](settings.queue_requests, settings.queue_bytes)
        self.last_busy_at: float | None = None
        self.on_dispatch: Callable[[], None] = lambda: None
        self._chooser = Chooser(self.ledger, settings)
        self._rng = rng or random.Random()
        self._dispatch_count = 0
        self._housekeeping_at = 0.0
        self._is_releasing = False
        self.ledger.on_prefill_released = self.release_held
        fleet.on_stored = self.ledger.on_stored
        fleet.on_removed = self._forget

    def check_model(self, model: str | None) -> Refusal | None:
        """Counts nothing. While no name is known, any may be right."""
        names = self.fleet.model_names
        return refusals.unknown_model(model) if model and names and model not in names else None

    def preview(self, request: RouteRequest, now: float) -> Plan | Refusal:
        """Where the request would go. Changes nothing, not even how later ties break."""
        if refusal := self.check_model(request.model):
            return refusal
        return self._chooser.plan(request, random.Random(), now) or refusals.NO_WORKER

    def submit(
        self, request: RouteRequest, now: float, on_release: Callable[[Decision], None] | None
    ) -> Decision | Ticket:
        """With a ticket, `on_release` is called once, later, unless the ticket is withdrawn.

        It must not submit or withdraw. Without `on_release` the request is never held.
        """
        self.last_busy_at = now
        if refusal := self.check_model(request.model):
            return self._refuse(refusal)
        plan = self._chooser.plan(request, self._rng, now)
        if plan is None:
            if on_release is None or request.failed_workers or not self.settings.wake_seconds:
                return self._refuse(refusals.NO_WORKER)
        elif on_release is None or not self._must_wait(request, plan, now):
            return self._assign(request, plan, now)
        return self._hold(request, plan, on_release, now)

    def withdraw(self, ticket: Ticket) -> None:
        """The client has left. Does nothing if the ticket was already released."""
        if ticket in self.queue:
            self._unqueue(ticket, was_served=False)
            self.metrics.phases["both"].outcomes[Outcome.CANCELLED].inc()

    def tick(self, now: float) -> None:
        """Call every TICK_SECONDS. It also ticks the fleet."""
        ledger = self.ledger
        ledger.run_timers(now)
        self.fleet.loads.sample(now, ledger.traffic.prefill_tokens_per_request.value or 0.0)
        if ledger.open_leases or self.queue or self.last_busy_at is None:
            self.last_busy_at = now
        self.release_held(now)
        if now < self._housekeeping_at:
            return
        self._housekeeping_at = now + HOUSEKEEPING_SECONDS
        self.fleet.tick(now)
        ledger.sessions.expire(now)
        ledger.responses.expire(now)
        for ticket in self.queue.overdue(now):
            self._turn_away(
                ticket, refusals.QUEUE_TIMEOUT if ticket.target else refusals.WAKE_TIMEOUT
            )

    def release_held(self, now: float) -> None:
        """Chooses again for held requests, in their order, and dispatches those that can go."""
        if not self.queue or self._is_releasing:
            return
        self._is_releasing = True
        try:
            scored = second_thoughts = 0
            for looked_at, ticket in enumerate(self.queue.in_order(now)):
                if scored >= MAX_SCORED_PER_PASS or looked_at >= MAX_LOOKED_AT_PER_PASS:
                    break
                if ticket.target is not None and self._is_saturated(ticket.target, now):
                    second_thoughts += 1
                    if second_thoughts > MAX_SECOND_THOUGHTS_PER_PASS:
                        continue
                scored += self._try_release(ticket, now)
        finally:
            self._is_releasing = False

    def _try_release(self, ticket: Ticket, now: float) -> bool:
        """Returns whether there was any candidate to score."""
        self._wait_for(ticket, None)
        plan = self._chooser.plan(ticket.request, self._rng, now)
        if plan is None:
            return False
        if self._must_wait(ticket.request, plan, now):
            self._wait_for(ticket, plan.prefiller.target)
        else:
            self._unqueue(ticket, was_served=True)
            self.metrics.queue_wait.observe(now - ticket.held_at)
            ticket.on_release(self._assign(ticket.request, plan, now))
        return True

    def _must_wait(self, request: RouteRequest, plan: Plan, now: float) -> bool:
        may_hold = self.ledger.policy.holds_requests and self.settings.queue_requests > 0
        # A retry has waited its turn already.
        is_retry = bool(request.failed_workers)
        return may_hold and not is_retry and self._is_saturated(plan.prefiller.target, now)

    def _is_saturated(self, target: Target, now: float) -> bool:
        if target.is_removed or target.worker.state != "ready":
            return False
        figures, limit = self.fleet.loads.values[:, target.slot], self.settings.saturation_tokens
        # The first test is implied by the second, and far cheaper.
        is_loaded = figures[loads.PREFILL_TOKENS] > limit
        return bool(is_loaded and loads.prefill_left(figures, now) > limit)

    def _hold(
        self,
        request: RouteRequest,
        plan: Plan | None,
        on_release: Callable[[Decision], None],
        now: float,
    ) -> Refusal | Ticket:
        while not self.queue.has_room(request):
            loser = self.queue.giving_way_to(request)
            if loser is None:
                return self._refuse(refusals.QUEUE_FULL)
            self._turn_away(loser, refusals.QUEUE_FULL)
        patience = self.settings.queue_seconds if plan else self.settings.wake_seconds
        prefill_tokens = request.prompt_tokens - (plan.prefiller.reusable_tokens if plan else 0)
        ticket = Ticket(request, on_release, now, now + patience, max(1, prefill_tokens))
        self.queue.add(ticket)
        self._wait_for(ticket, plan.prefiller.target if plan else None)
        return ticket

    def _wait_for(self, ticket: Ticket, target: Target | None) -> None:
        values = self.fleet.loads.values
        # A removed target's column may be another's by now.
        if ticket.target is not None and not ticket.target.is_removed:
            values[loads.HELD_TOKENS, ticket.target.slot] -= ticket.prefill_tokens
            values[loads.HELD_REQUESTS, ticket.target.slot] -= 1
        ticket.target = target
        if target is not None:
            values[loads.HELD_TOKENS, target.slot] += ticket.prefill_tokens
            values[loads.HELD_REQUESTS, target.slot] += 1

    def _unqueue(self, ticket: Ticket, was_served: bool) -> None:
        self._wait_for(ticket, None)
        self.queue.remove(ticket, was_served)

    def _turn_away(self, ticket: Ticket, refusal: Refusal) -> None:
        self._unqueue(ticket, was_served=False)
        ticket.on_release(self._refuse(refusal))

    def _refuse(self, refusal: Refusal) -> Refusal:
        self.metrics.count_refusal(refusal.status, refusal.code)
        return refusal

    def _assign(self, request: RouteRequest, plan: Plan, now: float) -> Assignment:
        if not request.failed_workers:
            self._learn_from(request, plan, now)
        self._dispatch_count += 1
        self.ledger.contention.on_dispatch(now)
        self.on_dispatch()
        for choice in filter(None, plan):
            self.fleet.loads.values[loads.LAST_DISPATCH, choice.target.slot] = self._dispatch_count
            self.fleet.loads.values[loads.SENT_SINCE_REPORT, choice.target.slot] += 1
        if plan.prefill is None:
            return Assignment(Lease(self.ledger, request, plan.main, "both", now))
        decode = Lease(self.ledger, request, plan.main, "decode", now)
        decode.prefill_side = Lease(self.ledger, request, plan.prefill, "prefill", now)
        return Assignment(decode, decode.prefill_side)

    def _learn_from(self, request: RouteRequest, plan: Plan, now: float) -> None:
        choice, ledger = plan.prefiller, self.ledger
        if hashes := choice.hashes:
            self._chooser.popularity.record(hashes, now)
        ledger.traffic.on_dispatch(request.prompt_tokens, choice.reusable_tokens, now)
        if unique_tokens := choice.unique_hit_tokens:
            ledger.traffic.on_unique_hit(choice.target, unique_tokens, now)
        if request.fallback_reason or choice.reason == "scoring_failed":
            self.metrics.fallbacks.labels(request.fallback_reason or choice.reason).inc()
        if request.fallback_reason or not request.by_load:
            ledger.self_check.record("tokenized", request.fallback_reason is None)

    def _forget(self, target: Target) -> None:
        self.ledger.speed.forget(target)
        self.ledger.traffic.forget(target)
