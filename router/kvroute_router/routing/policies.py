"""A policy prices each candidate as a sum of named terms. The lowest wins; ties break at random.

Other packages add theirs as a `Policy` subclass in the entry point group `kvroute.policies`.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import numpy as np

from kvroute_common.errors import UserError
from kvroute_common.hashing import unpack_hashes
from kvroute_router.base.metrics import Outcome
from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.state.popularity import REBATE
from kvroute_router.workers.loads import Floats
from kvroute_router.workers.worker import Target

if TYPE_CHECKING:
    from kvroute_router.routing.lease import Lease

ENTRY_POINT_GROUP = "kvroute.policies"

Terms = dict[str, Floats]


def total(terms: Terms, candidate_count: int) -> Floats:
    costs = np.zeros(candidate_count)
    for term in terms.values():
        costs += term
    return costs


class Policy(ABC):
    # Whether a request waits at the router while its chosen worker is saturated.
    holds_requests = False

    @abstractmethod
    def terms(self, candidates: Candidates) -> Terms:
        """Must change no state: it also answers `/route`, and runs again for a held request."""

    def on_start(self, target: Target, hashes: bytes) -> None:  # noqa: B027
        """A prompt with these packed block hashes was given to `target`."""

    def on_end(self, target: Target, hashes: bytes) -> None:  # noqa: B027
        """That request has ended."""

    def on_lease_start(self, lease: "Lease", now: float) -> None:
        """As `on_start`, for a policy that needs the request or the time."""
        self.on_start(lease.target, lease.hashes)

    def on_lease_end(self, lease: "Lease", outcome: Outcome, now: float) -> None:
        self.on_end(lease.target, lease.hashes)


class KvPolicy(Policy):
    """Where the request starts soonest, at the least harm to the pool's cache. In tokens."""

    holds_requests = True
    # A second copy of a prefix evicts something else. The full rebate cancels its prefill.
    copy_weight = 1 / REBATE
    # Storing a token evicts one, which is computed again if it returns.
    eviction_weight = 1.0
    # Before anything is known of returns, the emptier cache or the older blocks are the better bet.
    fullness_weight = 0.25
    # Two routers' prompts that meet on a worker share a pass, and so each delays the other.
    collision_weight = 2.0
    # Running requests slow every pass, mostly by their context.
    request_tokens = 10.0
    context_weight = 0.008
    # Far more requests than the mean cost much more, however short they are.
    crowded_ratio = 1.25
    crowded_slack_requests = 2
    crowded_request_tokens = 200.0

    def terms(self, candidates: Candidates) -> Terms:
        slowness, uncached = candidates.slowness, candidates.uncached_tokens
        copied, work = candidates.copy_tokens, uncached + candidates.attention_tokens
        # What many conversations share is no reason to choose a worker.
        if candidates.is_due_a_copy:
            uncached, copied = np.full_like(uncached, uncached.min()), np.zeros_like(copied)
            work = np.full_like(work, work.min())
        eviction = (
            self.eviction_weight * candidates.evicted_return_chance
            + self.fullness_weight * candidates.fullness
        )
        # The queue lets the shorter of two requests go first, and only that one delays the other.
        held = np.minimum(candidates.held_prefill_tokens, candidates.held_requests * uncached)
        unseen = self.collision_weight * candidates.unseen_prefill_tokens
        dearness = 1 + candidates.tokens_per_pair * candidates.queued_depth
        ahead = candidates.remaining_prefill_tokens * dearness + unseen + held
        active = candidates.active_requests * slowness
        fair = self.crowded_ratio * active.sum() / len(active) + self.crowded_slack_requests
        crowding = self.crowded_request_tokens * np.maximum(active - fair, 0)
        # Idle workers tie with the fastest of them, so that a quiet pool uses every cache.
        idle_slowness = slowness.min(where=active == 0, initial=np.inf)
        redone = candidates.usual_dearness
        return {
            "queued_prefill": ahead * slowness,
            "uncached": work * np.where(active, slowness, idle_slowness),
            "second_copy": self.copy_weight * redone * copied,
            "eviction": redone * eviction * uncached,
            "active_requests": self.request_tokens * active + crowding,
            "active_context": self.context_weight * candidates.active_context_tokens,
        }


class DecodePolicy(Policy):
    """The decode side of a hand-off: the lightest batch that has room for the prompt. In tokens."""

    request_tokens = 200.0
    context_weight = 0.01
    # A cached block saves a transfer, which is far cheaper than the prefill it stands for.
    transfer_weight = 0.1

    def terms(self, candidates: Candidates) -> Terms:
        capacity = candidates.capacity_tokens
        free = capacity * (1 - candidates.kv_usage)
        return {
            "active_requests": self.request_tokens * candidates.active_requests,
            "active_context": self.context_weight * candidates.active_context_tokens,
            "kv_usage": self.context_weight * (capacity - free),
            "no_room": np.maximum(candidates.uncached_tokens - free, 0) * (capacity > 0),
            "transfer": self.transfer_weight * candidates.uncached_tokens,
        }


class OverlapPolicy(Policy):
    """The largest cached share, less the engine's own KV usage and queue."""

    def terms(self, candidates: Candidates) -> Terms:
        waiting = candidates.waiting_requests
        return {
            "cached_share": -2 * candidates.reusable_tokens / max(1, candidates.prompt_tokens),
            "kv_usage": candidates.kv_usage,
            "waiting": waiting / max(1, waiting.max()),
        }


class BlocksPolicy(Policy):
    """Prefill, queued and new, plus the distinct blocks of running requests and this one."""

    prefill_weight = 1.0

    def __init__(self) -> None:
        self._active: dict[Target, Counter[int]] = {}

    def terms(self, candidates: Candidates) -> Terms:
        prefill = candidates.dispatched_prefill_tokens + candidates.uncached_tokens
        active = [self._distinct_tokens(target, candidates) for target in candidates.group.targets]
        return {"prefill": self.prefill_weight * prefill, "active_blocks": np.array(active, float)}

    def on_start(self, target: Target, hashes: bytes) -> None:
        if hashes:
            self._active.setdefault(target, Counter()).update(unpack_hashes(hashes))

    def on_end(self, target: Target, hashes: bytes) -> None:
        if not hashes:
            return
        active = self._active[target]
        for block in unpack_hashes(hashes):
            if (users := active.pop(block)) > 1:
                active[block] = users - 1
        if not active:
            del self._active[target]

    def _distinct_tokens(self, target: Target, candidates: Candidates) -> int:
        block_size = target.worker.block_size
        prompt = memoryview(candidates.request.hashes(block_size, candidates.group.adapter))
        active = self._active.get(target, ())
        shared = bisect_left(prompt.cast("Q"), True, key=lambda block: block not in active)
        return (len(active) - shared) * block_size + candidates.prompt_tokens


class LeastLoadedPolicy(Policy):
    def terms(self, candidates: Candidates) -> Terms:
        return {"active_requests": candidates.active_requests}


class RoundRobinPolicy(Policy):
    """Whoever has waited longest for a turn."""

    def terms(self, candidates: Candidates) -> Terms:
        return {"last_turn": candidates.last_dispatch}


class RandomPolicy(Policy):
    def terms(self, candidates: Candidates) -> Terms:
        return {"tie": np.zeros(len(candidates))}


POLICIES: dict[str, type[Policy]] = {
    "kv": KvPolicy,
    "overlap": OverlapPolicy,
    "blocks": BlocksPolicy,
    "least-loaded": LeastLoadedPolicy,
    "round-robin": RoundRobinPolicy,
    "random": RandomPolicy,
}


def load_policy(name: str) -> Policy:
    if name in POLICIES:
        return POLICIES[name]()
    added = entry_points(group=ENTRY_POINT_GROUP)
    if name not in added.names:
        known = ", ".join([*POLICIES, *sorted(added.names)])
        raise UserError(f"there is no policy {name!r}; choose from {known}")
    try:
        policy = added[name].load()()
    except Exception as error:
        raise UserError(f"the policy {name!r} failed to load: {error!r}") from error
    if not isinstance(policy, Policy):
        raise UserError(f"the policy {name!r} is not a subclass of {__name__}.Policy")
    return policy
