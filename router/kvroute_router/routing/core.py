"""One pool's routing. Messages, requests and the time go in, and decisions come out."""

import random
from collections.abc import Sequence
from itertools import islice

from kvroute_router.base import refusals
from kvroute_router.base.metrics import Metrics
from kvroute_router.base.refusals import Refusal
from kvroute_router.base.timers import Timers
from kvroute_router.routing.admission import Admission, Room, Saturation
from kvroute_router.routing.blame.judge import Judge
from kvroute_router.routing.blame.trials import Trials
from kvroute_router.routing.chooser import Choice, Chooser, Plan
from kvroute_router.routing.health.cache_room import CacheRoom
from kvroute_router.routing.health.self_check import SelfCheck
from kvroute_router.routing.health.traffic import Traffic
from kvroute_router.routing.policies import Policy
from kvroute_router.routing.queue import QueueEntry, RequestQueue
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.room_line import RoomLine
from kvroute_router.routing.routed import OnDecision, RoutedRequest
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.routing.state.bindings import Bindings
from kvroute_router.routing.state.cache_use import CacheUse
from kvroute_router.routing.state.forks import Forks
from kvroute_router.routing.state.in_flight import InFlight
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.routing.state.popularity import Popularity
from kvroute_router.routing.state.replicas import Replicas
from kvroute_router.routing.state.unseen_prefill import UnseenPrefill
from kvroute_router.workers import loads
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.model_filter import ModelFilter
from kvroute_router.workers.worker import Target

TICK_SECONDS = 0.02
HOUSEKEEPING_SECONDS = 0.25
RESPONSE_LIFETIME_SECONDS = 24 * 3600.0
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


class RoutingCore:
    """The router, the simulator and the tests all build this. `router_id` is new at every start."""

    def __init__(
        self,
        policy: Policy,
        settings: RoutingSettings | None = None,
        *,
        router_id: str = "router",
        rng: random.Random | None = None,
        metrics: Metrics | None = None,
        models: Sequence[str] = (),
        adapters: Sequence[str] = (),
        members: DnsMembers | None = None,
        model_filter: ModelFilter | None = None,
    ) -> None:
        self.policy = policy
        self.settings = settings = settings or RoutingSettings()
        self.metrics = metrics or Metrics()
        self._rng = rng or random.Random()
        self.fleet = fleet = Fleet(
            self.metrics,
            self._rng,
            models,
            adapters,
            members,
            self._on_stored,
            self._forget,
            model_filter,
        )
        self.timers = Timers()
        self.in_flight = InFlight(fleet.loads)
        self.latency = LatencyModel(fleet.loads, settings.learn_speed)
        self.trials = Trials(fleet, self.latency)
        self.judge = Judge(fleet, self.trials)
        self.popularity = Popularity()
        self.forks = Forks()
        self.cache_use = CacheUse(fleet)
        self.room_line = RoomLine()
        self.unseen = UnseenPrefill()
        self.sessions = Bindings(settings.session_seconds)
        self.responses = Bindings(RESPONSE_LIFETIME_SECONDS)
        self.traffic = Traffic()
        self.cache_room = CacheRoom(self.cache_use, self.traffic, fleet.loads)
        self.self_check = SelfCheck(self.metrics)
        self.queue = RequestQueue[RoutedRequest](settings.queue_requests, settings.queue_bytes)
        self.admission: Admission = (
            Room(self.latency, settings.saturation_tokens, self.cache_use, self.room_line)
            if settings.admission
            else Saturation(self.latency, settings.saturation_tokens)
        )
        self.replicas = Replicas(router_id, self)
        self.chooser = Chooser(self)
        self.last_busy_at: float | None = None
        self._dispatch_count = 0
        self._housekeeping_at = 0.0

    def check_model(self, model: str | None) -> Refusal | None:
        """Counts nothing. While no name is known, any may be right."""
        names = self.fleet.model_names
        return refusals.unknown_model(model) if model and names and model not in names else None

    def preview(self, request: RouteRequest, now: float) -> Plan | Refusal:
        """Where the request would go. Changes nothing, not even how later ties break."""
        if refusal := self.check_model(request.model):
            return refusal
        return self.chooser.plan(request, random.Random(), now) or refusals.NO_WORKER

    def submit(self, request: RouteRequest, now: float, on_decision: OnDecision) -> RoutedRequest:
        """`on_decision` is called whenever the request gets a lease or is refused, perhaps at once.

        It runs in the middle of the core's work, so it must neither submit nor report.
        """
        routed = RoutedRequest(self, request, on_decision)
        if refusal := self.judge.quarantine.refusal(request.fingerprint, now):
            routed.refuse(refusal)
        else:
            self.place(routed, now)
        return routed

    def place(self, routed: RoutedRequest, now: float) -> None:
        """Starts the request's next attempt, holds it, or refuses it."""
        self.last_busy_at, request = now, routed.request
        if refusal := self.check_model(request.model):
            routed.refuse(refusal)
            return
        plan = self.chooser.plan(request, self._rng, now)
        # A retry has waited its turn already, and a lookup has nothing to wait for.
        may_wait = not routed.attempts and not request.is_lookup
        if plan is None and not (may_wait and self._wake_seconds(request)):
            routed.refuse(refusals.NO_WORKER)
        elif plan is None or (may_wait and self._must_wait(request, plan, now)):
            self._hold(routed, plan, now)
        else:
            self._dispatch(routed, plan, now)

    def on_replica_message(self, payload: bytes, now: float) -> None:
        if self.replicas.on_message(payload, now):
            self.release_held(now)

    def tick(self, now: float) -> None:
        """Call every TICK_SECONDS."""
        self.timers.run(now)
        self.fleet.loads.sample(now, self.traffic.prefill_tokens_per_request.value or 0.0)
        if self.in_flight.open_leases or self.queue or self.last_busy_at is None:
            self.last_busy_at = now
        self.release_held(now, is_news=False)
        if now < self._housekeeping_at:
            return
        self._housekeeping_at = now + HOUSEKEEPING_SECONDS
        self.fleet.tick(now)
        self.judge.tick(now)
        self.trials.tick(self.in_flight.loaded_targets, now)
        if self.cache_use.tick(now):
            self.cache_room.update(now)
        self._release_for_room(now)
        self.sessions.expire(now)
        self.responses.expire(now)
        for entry in self.queue.overdue(now):
            late = refusals.QUEUE_TIMEOUT if entry.target else refusals.WAKE_TIMEOUT
            self._turn_away(entry, refusals.CACHE_FULL if entry.for_room else late, now)

    def release_held(self, now: float, is_news: bool = True) -> None:
        """Chooses again for held requests, in their order, and dispatches those that can go."""
        if len(self.queue) == self.queue.waiting_for_room:
            return
        scored = second_thoughts = 0
        for looked_at, entry in enumerate(self.queue.in_order(now)):
            if scored >= MAX_SCORED_PER_PASS or looked_at >= MAX_LOOKED_AT_PER_PASS:
                break
            if entry.target is not None and self.admission.is_blocked(entry.target, now):
                second_thoughts += 1
                is_fresh = now - entry.scored_at < STALE_SHARE_OF_WAIT * (now - entry.held_at)
                if second_thoughts > MAX_SECOND_THOUGHTS_PER_PASS or (is_fresh and not is_news):
                    continue
            scored += self._try_release(entry, now)

    def unqueue(self, routed: RoutedRequest, was_served: bool, now: float) -> None:
        entry, routed.entry = routed.entry, None
        assert entry is not None
        self._wait_for(entry, None)
        self.queue.remove(entry, was_served)
        if entry.for_room:
            self.cache_use.end(routed, now)
            if not was_served:
                self.room_line.keep_place(entry.request, entry.asked_at, now)
            if not self.queue.waiting_for_room:
                self.room_line.first = None

    def _release_for_room(self, now: float) -> None:
        """Tries the first in line, and behind it only those that are small beside it."""
        if not self.queue.waiting_for_room:
            return
        line, is_first, scored = self.room_line, True, 0
        for entry in islice(self.queue.in_order(now, for_room=True), MAX_LOOKED_AT_PER_PASS):
            if is_first:
                line.put_first(entry.request, entry.prefill_tokens, now)
            elif not line.may_pass(entry.prefill_tokens):
                continue
            plan = self.chooser.plan(entry.request, self._rng, now)
            if plan is None or self._must_wait(entry.request, plan, now):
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
        plan = self.chooser.plan(entry.request, self._rng, now)
        if plan is None:
            return False
        if not self._must_wait(entry.request, plan, now):
            self._serve(entry, plan, now)
        elif plan.prefiller.has_room:
            self._wait_for(entry, plan.prefiller.target)
        else:
            self.unqueue(entry.owner, False, now)
            self._hold(entry.owner, plan, now)
        return True

    def _serve(self, entry: QueueEntry[RoutedRequest], plan: Plan, now: float) -> None:
        self.unqueue(entry.owner, True, now)
        self.metrics.queue_wait.observe(now - entry.held_at)
        if entry.for_room:
            self.metrics.room_wait.observe(now - entry.held_at)
        self._dispatch(entry.owner, plan, now)

    def _must_wait(self, request: RouteRequest, plan: Plan, now: float) -> bool:
        may_hold = self.policy.holds_requests and self.settings.queue_requests > 0
        return may_hold and (
            not plan.prefiller.has_room or self.admission.must_wait(request, plan, now)
        )

    def _wake_seconds(self, request: RouteRequest) -> float:
        is_loading = self.fleet.loading(request.model)
        return max(self.settings.wake_seconds, ADAPTER_WAIT_SECONDS if is_loading else 0.0)

    def _hold(self, routed: RoutedRequest, plan: Plan | None, now: float) -> None:
        request, choice = routed.request, plan.prefiller if plan else None
        tokens = max(1, request.prompt_tokens - (choice.reusable_tokens if choice else 0))
        if choice is not None and not choice.has_room:
            self._hold_for_room(routed, choice, tokens, now)
            return
        patience = self.settings.queue_seconds if plan else self._wake_seconds(request)
        entry = QueueEntry(request, routed, now, now + patience, tokens)
        if self._enqueue(entry, refusals.QUEUE_FULL, now):
            self._wait_for(entry, choice.target if choice else None)

    def _hold_for_room(
        self, routed: RoutedRequest, choice: Choice, tokens: int, now: float
    ) -> None:
        request, line, use = routed.request, self.room_line, self.cache_use
        patience = ROOM_PATIENCE * self.settings.queue_seconds
        asked_at = line.take_place(request, now)
        earlier_seconds = now - (request.arrived_at if asked_at is None else asked_at)
        entry = QueueEntry(
            request, routed, now, now + patience, tokens, None, True, earlier_seconds
        )
        use.begin(routed, choice.target, choice.hashes, now, False, is_arrival=asked_at is None)
        # A client that is told at once can say so, or go elsewhere, and holds no memory here.
        if not line.may_pass(tokens) and self.queue.expected_seconds(entry) > SAFE_WAIT * patience:
            routed.refuse(refusals.CACHE_FULL)
        elif self._enqueue(entry, refusals.CACHE_FULL, now):
            if line.first is None:
                line.put_first(request, tokens, now)
            return
        use.end(routed, now)
        line.keep_place(request, entry.asked_at, now)

    def _enqueue(self, entry: QueueEntry[RoutedRequest], if_full: Refusal, now: float) -> bool:
        losers = self.queue.giving_way_to(entry)
        if losers is None:
            entry.owner.refuse(if_full)
            return False
        for loser in losers:
            self._turn_away(
                loser, refusals.CACHE_FULL if loser.for_room else refusals.QUEUE_FULL, now
            )
        entry.owner.entry = entry
        self.queue.add(entry)
        return True

    def _wait_for(self, entry: QueueEntry[RoutedRequest], target: Target | None) -> None:
        values = self.fleet.loads.values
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

    def _dispatch(self, routed: RoutedRequest, plan: Plan, now: float) -> None:
        if not routed.attempts:
            self._learn_from(routed.request, plan, now)
        self._dispatch_count += 1
        self.unseen.on_dispatch(now)
        for choice in filter(None, plan):
            self.fleet.loads.values[loads.LAST_DISPATCH, choice.target.slot] = self._dispatch_count
            self.fleet.loads.values[loads.SENT_SINCE_REPORT, choice.target.slot] += 1
            self.traffic.on_sent_to(choice.target, now)
        routed.begin(plan, now)

    def _learn_from(self, request: RouteRequest, plan: Plan, now: float) -> None:
        choice = plan.prefiller
        if hashes := choice.hashes:
            self.popularity.record(hashes, now)
            best_tokens = max(choice.candidates.reusable_tokens.tolist())
            self.forks.record(hashes, int(best_tokens) // choice.target.worker.block_size)
        self.traffic.on_dispatch(request.prompt_tokens, choice.reusable_tokens, now)
        if unique_tokens := choice.unique_hit_tokens:
            self.traffic.on_unique_hit(choice.target, unique_tokens, now)
        if request.fallback_reason or choice.reason == "scoring_failed":
            self.metrics.fallbacks.labels(request.fallback_reason or choice.reason).inc()

    def _on_stored(self, target: Target, hashes: bytes, now: float) -> None:
        self.in_flight.on_stored(target, hashes, now)

    def _forget(self, target: Target) -> None:
        self.latency.forget(target)
        self.trials.forget(target)
        self.cache_use.forget(target)
        self.traffic.forget(target)
