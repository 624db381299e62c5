"""Ranks workers by what removing them would cost."""

from collections import defaultdict
from collections.abc import Iterable

from kvroute_common.status import PoolStatus

# What one request in flight is worth, in tokens of hits.
REQUEST_COST_TOKENS = 200


def coldest_first(routers: Iterable[PoolStatus]) -> list[str]:
    """Ready workers, starting with the one whose cache and work in flight are worth least."""
    hits: defaultdict[str, float] = defaultdict(float)
    work: defaultdict[str, float] = defaultdict(float)
    for router in routers:
        for each in router.workers:
            if each.state == "ready":
                # Each router counts its own hits, but all routers' requests.
                hits[each.worker] += each.unique_hit_tokens
                tokens = each.queued_prefill_tokens + REQUEST_COST_TOKENS * each.active_requests
                work[each.worker] = max(work[each.worker], tokens)
    return sorted(hits, key=lambda worker: (hits[worker] + work[worker], worker))
