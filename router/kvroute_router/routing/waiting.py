"""Holds the requests that cannot go yet, and lets each go or turns it away in time."""

import math
import random
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from kvroute_router.base import refusals
from kvroute_router.base.refusals import Refusal
from kvroute_router.routing.chooser import Choice, Plan
from kvroute_router.routing.queue import QueueEntry
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.routed import RoutedRequest
from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target

if TYPE_CHECKING:
    from kvroute_router.routing.core import RoutingCore

# How long a request waits for the first worker to load its adapter.
ADAPTER_WAIT_SECONDS = 30.0
# Bounds on one pass over the queue, so that a long queue cannot stall the event loop.
MAX_SCORED_PER_PASS = 32
MAX_LOOKED_AT_PER_PASS = 512
# Requests whose worker is still blocked may do better elsewhere by now; a few are tried again.
MAX_SECOND_THOUGHTS_PER_PASS = 4
# If only time has passed, that is worth doing less often the longer they have waited.
STALE_SHARE_OF_WAIT = 0.25
# Room comes only when a conversation pauses, so the wait for it may be this many --queue-seconds.
# By default that ends before the five minutes after which agents stop listening.
ROOM_PATIENCE = 4
# A request is refused at once unless it should be served within this share of that.
SAFE_WAIT = 0.75


class Waiting:
    def __init__(self, core: "RoutingCore", rng: random.Random) -> None:
        self._core = core
        self._queue = core.queue
        self._line = core.room_line
        self._rng = rng

    def tick(self, now: float) -> None:
        """Call a few times a second."""
        self._release_for_room(now)
        for entry in self._queue.overdue(now):
            late = refusals.QUEUE_TIMEOUT if entry.target else refusals.WAKE_TIMEOUT
            self._turn_away(entry, refusals.CACHE_FULL if entry.for_room else late, now)

    def close(self, now: float) -> None:
        """Refuses all that wait, since nothing will tick for them any more."""
        for entry in self._queue.overdue(math.inf):
            self._turn_away(entry, refusals.NO_WORKER, now)

    def release(self, now: float, is_news: bool = True) -> None:
        """Chooses again for held requests, in their order, and dispatches those that can go."""
        if len(self._queue) == self._queue.waiting_for_room:
            return
        scored = 0
        for entry in self._worth_trying(now, is_news):
            scored += self._try_release(entry, now)
            if scored >= MAX_SCORED_PER_PASS:
                break

    def unqueue(self, routed: RoutedRequest, was_served: bool, now: float) -> None:
        entry, routed.entry = routed.entry, None
        assert entry is not None
        self._wait_for(entry, None)
        self._queue.remove(entry, was_served)
        if entry.for_room:
            self._core.cache_use.end(routed, now)
            if not was_served:
                self._line.keep_place(entry.request, entry.asked_at, now)
            if not self._queue.waiting_for_room:
                self._line.first = None

    def _worth_trying(self, now: float, is_news: bool) -> Iterator[QueueEntry[RoutedRequest]]:
        """Ends once all that are left wait for blocked targets, and would get no more tries."""
        queue, table = self._queue, self._core.fleet.loads
        second_thoughts = stuck_requests = 0
        stuck: set[Target] = set()
        for entry in islice(queue.in_order(now), MAX_LOOKED_AT_PER_PASS):
            target = entry.target
            if target in stuck:
                continue
            if target is None or not self._core.admission.is_blocked(target, now):
                yield entry
            elif second_thoughts < MAX_SECOND_THOUGHTS_PER_PASS:
                second_thoughts += 1
                if is_news or now - entry.scored_at >= STALE_SHARE_OF_WAIT * (now - entry.held_at):
                    yield entry
            else:
                stuck.add(target)
                stuck_requests += table.values[loads.HELD_REQUESTS, target.slot]
                if stuck_requests >= len(queue) - queue.waiting_for_room:
                    return

    def _release_for_room(self, now: float) -> None:
        """Tries the first in line, and behind it only those that are small beside it."""
        if not self._queue.waiting_for_room:
            return
        line, is_first, scored = self._line, True, 0
        for entry in islice(self._queue.in_order(now, for_room=True), MAX_LOOKED_AT_PER_PASS):
            if is_first:
                line.put_first(entry.request, entry.prefill_tokens, now)
            elif not line.may_pass(entry.prefill_tokens):
                continue
            plan = self._core.chooser.plan(entry.request, self._rng, now)
            if plan is None:
                # Its model has lost its workers, which is no reason for others to wait.
                pass
            elif self.must_wait(entry.request, plan, now):
                is_first = False
            else:
                if is_first:
                    line.moved_at = now
                self._serve(entry, plan, now)
            if (scored := scored + 1) >= MAX_SCORED_PER_PASS:
                break

    def _try_release(self, entry: QueueEntry[RoutedRequest], now: float) -> bool:
        """Returns whether there was any candidate to score."""
        self._wait_for(entry, None)
        entry.scored_at = now
        plan = self._core.chooser.plan(entry.request, self._rng, now)
        if plan is None:
            return False
        if not self.must_wait(entry.request, plan, now):
            self._serve(entry, plan, now)
        elif plan.prefiller.has_room:
            self._wait_for(entry, plan.prefiller.target)
        else:
            self.unqueue(entry.owner, False, now)
            self.hold(entry.owner, plan, now)
        return True

    def _serve(self, entry: QueueEntry[RoutedRequest], plan: Plan, now: float) -> None:
        # A twin of it may have killed engines while it waited.
        if refusal := self._core.judge.quarantine.refusal(entry.request.fingerprint, now):
            self._turn_away(entry, refusal, now)
            return
        self.unqueue(entry.owner, True, now)
        self._core.metrics.queue_wait.observe(now - entry.held_at)
        if entry.for_room:
            self._core.metrics.room_wait.observe(now - entry.held_at)
        self._core.dispatch(entry.owner, plan, now)

    def must_wait(self, request: RouteRequest, plan: Plan, now: float) -> bool:
        may_hold = self._core.policy.holds_requests and self._core.settings.queue_requests > 0
        return may_hold and (
            not plan.prefiller.has_room or self._core.admission.must_wait(request, plan, now)
        )

    def wake_seconds(self, request: RouteRequest) -> float:
        is_loading = self._core.fleet.groups.loading(request.model)
        return max(self._core.settings.wake_seconds, ADAPTER_WAIT_SECONDS if is_loading else 0.0)

    def hold(self, routed: RoutedRequest, plan: Plan | None, now: float) -> None:
        request, choice = routed.request, plan.prefiller if plan else None
        tokens = max(1, request.prompt_tokens - (choice.reusable_tokens if choice else 0))
        if choice is not None and not choice.has_room:
            self._hold_for_room(routed, choice, tokens, now)
            return
        patience = self._core.settings.queue_seconds if plan else self.wake_seconds(request)
        entry = QueueEntry(request, routed, now, now + patience, tokens)
        if self._enqueue(entry, refusals.QUEUE_FULL, now):
            self._wait_for(entry, choice.target if choice else None)

    def _hold_for_room(
        self, routed: RoutedRequest, choice: Choice, tokens: int, now: float
    ) -> None:
        request, line, use = routed.request, self._line, self._core.cache_use
        patience = ROOM_PATIENCE * self._core.settings.queue_seconds
        asked_at = line.take_place(request, now)
        earlier_seconds = now - (request.arrived_at if asked_at is None else asked_at)
        # Time already spent in the queue counts, but one that a worker has woken for gets a chance.
        deadline = max(request.arrived_at + patience, now + patience / 8)
        entry = QueueEntry(request, routed, now, deadline, tokens, None, True, earlier_seconds)
        use.begin(routed, choice.target, choice.hashes, now, False, is_arrival=asked_at is None)
        # A client that is told at once can say so, or go elsewhere, and holds no memory here.
        if not line.may_pass(tokens) and self._queue.expected_seconds(entry) > SAFE_WAIT * patience:
            routed.refuse(refusals.CACHE_FULL)
        elif self._enqueue(entry, refusals.CACHE_FULL, now):
            if line.first is None:
                line.put_first(request, tokens, now)
            return
        use.end(routed, now)
        line.keep_place(request, entry.asked_at, now)

    def _enqueue(self, entry: QueueEntry[RoutedRequest], if_full: Refusal, now: float) -> bool:
        losers = self._queue.giving_way_to(entry)
        if losers is None:
            entry.owner.refuse(if_full)
            return False
        for loser in losers:
            self._turn_away(
                loser, refusals.CACHE_FULL if loser.for_room else refusals.QUEUE_FULL, now
            )
        entry.owner.entry = entry
        self._queue.add(entry)
        return True

    def _wait_for(self, entry: QueueEntry[RoutedRequest], target: Target | None) -> None:
        values = self._core.fleet.loads.values
        # A removed target's column may be another's by now.
        if entry.target is not None and not entry.target.is_removed:
            values[loads.HELD_TOKENS, entry.target.slot] -= entry.prefill_tokens
            values[loads.HELD_REQUESTS, entry.target.slot] -= 1
        entry.target = target
        if target is not None:
            values[loads.HELD_TOKENS, target.slot] += entry.prefill_tokens
            values[loads.HELD_REQUESTS, target.slot] += 1

    def _turn_away(self, entry: QueueEntry[RoutedRequest], refusal: Refusal, now: float) -> None:
        self.unqueue(entry.owner, False, now)
        entry.owner.refuse(refusal)
