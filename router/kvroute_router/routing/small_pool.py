"""The sum of `KvPolicy.terms`, in plain floats. A property test keeps the two equal.

An array operation has a fixed cost, and the policy takes some fifty of them. For a few workers that
was a fifth of a short request's CPU, and a loop is far cheaper.
"""

from kvroute_router.routing.candidates import Candidates
from kvroute_router.routing.policies import KvPolicy
from kvroute_router.workers import loads

# The loop's cost grows with the pool, and that of arrays hardly does.
MAX_CANDIDATES = 16


def kv_costs(policy: KvPolicy, candidates: Candidates) -> list[float]:
    now, columns = candidates.now, candidates.load_columns()
    actives = [
        (figures[loads.ACTIVE_REQUESTS] + figures[loads.OUTSIDE_REQUESTS]) * figures[loads.SLOWNESS]
        for figures in columns
    ]
    fair = policy.crowded_ratio * sum(actives) / len(actives) + policy.crowded_slack_requests
    idle = [figures for figures, active in zip(columns, actives, strict=True) if not active]
    idle_slowness = min([figures[loads.SLOWNESS] for figures in idle], default=1.0)
    lacking = candidates.uncached_tokens.tolist()
    per_pair, square = candidates.tokens_per_pair, candidates.prompt_tokens**2
    works = [
        uncached + per_pair * (square - skipped**2) / 2
        for uncached, skipped in zip(lacking, candidates.skipped_tokens.tolist(), strict=True)
    ]
    if candidates.is_due_a_copy:
        works = [min(works)] * len(works)
        lacking, copies = [min(lacking)] * len(lacking), [0.0] * len(lacking)
    else:
        copies = candidates.copy_tokens.tolist()
    redone, costs = candidates.usual_dearness, []
    for figures, active, uncached, work, unseen, copied in zip(
        columns,
        actives,
        lacking,
        works,
        candidates.unseen_prefill_tokens.tolist(),
        copies,
        strict=True,
    ):
        slowness = figures[loads.SLOWNESS]
        off = abs(now - figures[loads.STRETCH_DUE_AT]) * figures[loads.STRETCH_TOKENS_PER_SECOND]
        left = figures[loads.PREFILL_TOKENS] - max(figures[loads.STRETCH_TOKENS] - off, 0)
        held = min(figures[loads.HELD_TOKENS], figures[loads.HELD_REQUESTS] * uncached)
        depth = figures[loads.PREFILL_PAIRS] / max(figures[loads.PREFILL_TOKENS], 1)
        ahead = (left + figures[loads.OUTSIDE_PREFILL_TOKENS]) * (1 + per_pair * depth)
        ahead += policy.collision_weight * unseen
        crowding = policy.crowded_request_tokens * max(active - fair, 0)
        eviction = (
            policy.eviction_weight * figures[loads.EVICTED_RETURN_CHANCE]
            + policy.fullness_weight * figures[loads.FULLNESS]
        )
        costs.append(
            (ahead + held) * slowness
            + work * (slowness if active else idle_slowness)
            + redone * (policy.copy_weight * copied + eviction * uncached)
            + (policy.request_tokens * active + crowding)
            + policy.context_weight * figures[loads.CONTEXT_TOKENS]
        )
    return costs
