"""Picks the target, or the pair of targets, for a request. Choosing changes no state."""

import logging
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVarTuple

import numpy as np

from kvroute_router.routing import small_pool
from kvroute_router.routing.admission import Mask
from kvroute_router.routing.blame.fitness import fit_for, holders
from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.policies import DecodePolicy, KvPolicy, LeastLoadedPolicy, Policy, total
from kvroute_router.routing.request import RouteRequest
from kvroute_router.workers.candidate_set import CandidateSet
from kvroute_router.workers.groups import Duty

if TYPE_CHECKING:
    from kvroute_router.routing.core import RoutingCore

log = logging.getLogger(__name__)

Args = TypeVarTuple("Args")

# A session leaves a worker that has this many requests more than twice the idlest one's.
SESSION_SLACK_REQUESTS = 16
_BY_LOAD = LeastLoadedPolicy()
_FOR_DECODE = DecodePolicy()


class Choice:
    """`reason` is cost, load, scoring_failed, session or response.

    `eligible` marks the candidates that have room for the request; None means all.
    """

    def __init__(
        self,
        candidates: Candidates,
        policy: Policy,
        position: int,
        reason: str,
        eligible: Mask | None = None,
    ) -> None:
        self.candidates, self.policy, self.position = candidates, policy, position
        self.reason, self.eligible = reason, eligible
        self.has_room = eligible is None or bool(eligible[position])
        group = candidates.group
        self.target = group.targets[position]
        self.cached_tokens = int(candidates.cached_tokens[position])
        self.reusable_tokens = int(candidates.reusable_tokens[position])
        self.hashes = candidates.request.hashes(self.target.worker.block_size, group.adapter)

    @property
    def unique_hit_tokens(self) -> float:
        """How much of its hit no other candidate could have served."""
        if not self.cached_tokens:
            return 0.0
        others: list[float] = self.candidates.cached_tokens.tolist()
        return max(0.0, others.pop(self.position) - max(others, default=0.0))


class Plan(NamedTuple):
    """`main` gives the answer, after `prefill` has computed the prompt if there is a hand-off."""

    main: Choice
    prefill: Choice | None = None

    @property
    def prefiller(self) -> Choice:
        return self.prefill or self.main


class Chooser:
    def __init__(self, core: "RoutingCore") -> None:
        self._core = core
        self._fleet = core.fleet
        self._settings = core.settings
        self._has_policy_failed = False

    def tell_policy(self, hook: Callable[[*Args], None], *args: *Args) -> None:
        try:
            hook(*args)
        except Exception as error:
            self._on_policy_failure(error)

    def plan(self, request: RouteRequest, rng: random.Random, now: float) -> Plan | None:
        """None when no worker can take the request."""
        is_blind = request.by_load or (request.fallback_reason and not request.prompts)
        policy = _BY_LOAD if is_blind else self._core.policy
        if request.may_split and (plan := self._split(request, policy, rng, now)):
            return plan
        group = self._able("whole", request, now)
        if not group:
            return None
        return Plan(self._follow_bindings(self._choose(request, group, policy, rng, now), now))

    def _split(
        self, request: RouteRequest, policy: Policy, rng: random.Random, now: float
    ) -> Plan | None:
        prefillers = self._able("prefill", request, now)
        if not prefillers:
            return None
        decoders = self._able("decode", request, now)
        if not decoders:
            return None
        # A worker without the decode role has no connector to receive blocks with. It prefills
        # for itself, so the pool's policy prices it.
        if any(target.worker.role == "both" for target in decoders.targets):
            whole = self._follow_bindings(self._choose(request, decoders, policy, rng, now), now)
            if whole.target.worker.role == "both":
                return Plan(whole)
            decoders = decoders.where(lambda target: target.worker.role != "both")
        decode = self._follow_bindings(self._choose(request, decoders, _FOR_DECODE, rng, now), now)
        worker = decode.target.worker
        is_light = (
            request.prompt_tokens - decode.reusable_tokens <= self._settings.local_prefill_tokens
        )
        if is_light and worker.can_serve_alone:
            return Plan(decode)
        return Plan(decode, self._choose(request, prefillers, policy, rng, now))

    def has_candidate(self, request: RouteRequest, now: float) -> bool:
        if (
            request.may_split
            and self._able("prefill", request, now)
            and self._able("decode", request, now)
        ):
            return True
        return bool(self._able("whole", request, now))

    def _able(self, duty: Duty, request: RouteRequest, now: float) -> CandidateSet:
        fleet, core = self._fleet, self._core
        group = fleet.groups.candidates(duty, request.model, request.engine, request.need)
        fit = fit_for(request, group, fleet.restricted, core.judge.suspects, now)
        if request.previous_response_id is None or duty == "prefill":
            return fit
        bound = core.responses.lookup(request.previous_response_id, now)
        holder = fleet.target(*bound) if bound else None
        found, need = holders(request, holder, fit, fleet), request.need
        return CandidateSet([t for t in found if need is None or need(t.worker)], group.adapter)

    def _choose(
        self,
        request: RouteRequest,
        group: CandidateSet,
        policy: Policy,
        rng: random.Random,
        now: float,
    ) -> Choice:
        core = self._core
        candidates = Candidates(request, group, core, now)
        eligible = core.admission.eligible(candidates) if policy.holds_requests else None
        try:
            return _cheapest(
                candidates, policy, eligible, rng, "load" if policy is _BY_LOAD else "cost"
            )
        except Exception as error:
            self._on_policy_failure(error)
            return _cheapest(candidates, _BY_LOAD, eligible, rng, "scoring_failed")

    def _on_policy_failure(self, error: Exception) -> None:
        """A policy can be a user's code, and no fault in it may cost a request."""
        if not self._has_policy_failed:
            self._has_policy_failed = True
            log.error("the policy failed; what it cannot price goes by load", exc_info=error)

    def _follow_bindings(self, choice: Choice, now: float) -> Choice:
        candidates, core = choice.candidates, self._core
        request = candidates.request
        if request.session_id is None and request.previous_response_id is None:
            return choice
        for name, bindings, reason in (
            (request.previous_response_id, core.responses, "response"),
            (request.session_id, core.sessions, "session"),
        ):
            bound = None if name is None else bindings.lookup(name, now)
            target = self._fleet.target(*bound) if bound else None
            position = candidates.group.position.get(target) if target else None
            if position is None:
                continue
            # Only one worker has a stored response, however busy it is.
            if reason == "response":
                return Choice(candidates, choice.policy, position, reason)
            home = Choice(candidates, choice.policy, position, reason, choice.eligible)
            if home.has_room and not self._is_overloaded(candidates, position):
                return home
        return choice

    def _is_overloaded(self, candidates: Candidates, position: int) -> bool:
        queued = candidates.dispatched_prefill_tokens + candidates.held_prefill_tokens
        active = candidates.active_requests
        # Moving costs the session its cache, so it waits for as long as that would take.
        patience = max(self._settings.saturation_tokens, candidates.reusable_tokens[position])
        return bool(
            queued[position] > queued.min() + patience
            or active[position] > 2 * active.min() + SESSION_SLACK_REQUESTS
        )


def _cheapest(
    candidates: Candidates, policy: Policy, eligible: Mask | None, rng: random.Random, reason: str
) -> Choice:
    if (
        eligible is None
        and type(policy) is KvPolicy
        and len(candidates) <= small_pool.MAX_CANDIDATES
    ):
        few = small_pool.kv_costs(policy, candidates)
        lowest = min(few)
        ties: Sequence[int] = [position for position, cost in enumerate(few) if cost == lowest]
    else:
        costs = total(policy.terms(candidates), len(candidates))
        if eligible is not None and eligible.any():
            costs[~eligible] = np.inf
        # A cost that is not a number leaves no tie, and raises.
        ties = (costs == costs[costs.argmin()]).nonzero()[0].tolist()
    return Choice(candidates, policy, ties[rng.randrange(len(ties))], reason, eligible)
