"""One pool's routing. Messages, requests and the time go in, and decisions come out."""

import random
from collections.abc import Sequence

from kvroute_router.base import refusals
from kvroute_router.base.metrics import Metrics
from kvroute_router.base.refusals import Refusal
from kvroute_router.base.timers import Timers
from kvroute_router.routing.admission import Admission, Room, Saturation
from kvroute_router.routing.blame.judge import Judge
from kvroute_router.routing.blame.trials import Trials
from kvroute_router.routing.chooser import Chooser, Plan
from kvroute_router.routing.health.cache_room import CacheRoom
from kvroute_router.routing.health.self_check import SelfCheck
from kvroute_router.routing.health.token_check import TokenCheck
from kvroute_router.routing.health.traffic import Traffic
from kvroute_router.routing.policies import Policy
from kvroute_router.routing.queue import RequestQueue
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.room_line import RoomLine
from kvroute_router.routing.routed import OnDecision, RoutedRequest
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.routing.state.bindings import Bindings
from kvroute_router.routing.state.cache_use import CacheUse
from kvroute_router.routing.state.chains import Chains
from kvroute_router.routing.state.forks import Forks
from kvroute_router.routing.state.in_flight import InFlight
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.routing.state.popularity import Popularity
from kvroute_router.routing.state.replicas import Replicas
from kvroute_router.routing.state.unseen_prefill import UnseenPrefill
from kvroute_router.routing.waiting import Waiting
from kvroute_router.workers import loads
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.model_filter import ModelFilter
from kvroute_router.workers.worker import Target

TICK_SECONDS = 0.02
HOUSEKEEPING_SECONDS = 0.25
RESPONSE_LIFETIME_SECONDS = 24 * 3600.0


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
        self.token_check = TokenCheck(self.self_check, self.metrics)
        self.chains = Chains(self.fleet)
        self.queue = RequestQueue[RoutedRequest](settings.queue_requests, settings.queue_bytes)
        self.admission: Admission = (
            Room(self.latency, settings.saturation_tokens, self.cache_use, self.room_line)
            if settings.admission
            else Saturation(self.latency, settings.saturation_tokens)
        )
        self.replicas = Replicas(router_id, self)
        self.chooser = Chooser(self)
        self.waiting = Waiting(self, self._rng)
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
        if plan is None and not (may_wait and self.waiting.wake_seconds(request)):
            routed.refuse(refusals.NO_WORKER)
        elif plan is None or (may_wait and self.waiting.must_wait(request, plan, now)):
            self.waiting.hold(routed, plan, now)
        else:
            self.dispatch(routed, plan, now)

    def on_replica_message(self, payload: bytes, now: float) -> None:
        if self.replicas.on_message(payload, now):
            self.waiting.release(now)

    def tick(self, now: float) -> None:
        """Call every TICK_SECONDS."""
        self.timers.run(now)
        self.fleet.loads.sample(now, self.traffic.prefill_tokens_per_request.value or 0.0)
        if self.in_flight.open_leases or self.queue or self.last_busy_at is None:
            self.last_busy_at = now
        self.waiting.release(now, is_news=False)
        if now < self._housekeeping_at:
            return
        self._housekeeping_at = now + HOUSEKEEPING_SECONDS
        self.fleet.tick(now)
        self.judge.tick(now)
        self.trials.tick(self.in_flight.loaded_targets, now)
        if self.cache_use.tick(now):
            self.cache_room.update(now)
        self.waiting.tick(now)
        self.sessions.expire(now)
        self.responses.expire(now)

    def dispatch(self, routed: RoutedRequest, plan: Plan, now: float) -> None:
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
