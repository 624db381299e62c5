"""Narrows a pool to the workers that are fit for one request."""

from collections.abc import Callable, Collection

from kvroute_router.base.faults import Fault
from kvroute_router.routing.request import RouteRequest
from kvroute_router.workers.candidate_set import CandidateSet
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target, Worker


def fit_for(
    request: RouteRequest,
    group: CandidateSet,
    restricted: Collection[Worker],
    suspects: Collection[Worker],
    now: float,
) -> CandidateSet:
    """Empty only if the request has failed on all that could serve it.

    `restricted` are the workers that may be barred or paused. `suspects` are to be avoided.
    """
    needed: float = request.needed_context
    if needed > group.shortest_context:
        # If none is long enough, the longest gives the truest refusal.
        needed = min(needed, max(worker.context_tokens for worker in group.workers))
        group = _prefer(group, lambda worker: worker.context_tokens >= needed)
    if restricted:
        group = _avoid(group, [w for w in restricted if w.standing.is_barred(request.kind, now)])
    if request.failed_workers:
        group = group.without(w for w in group.workers if w.id in request.failed_workers)
    if restricted:
        group = _avoid(
            group, [worker for worker in restricted if now < worker.standing.pause.until]
        )
    if suspects:
        group = _avoid(group, suspects)
    fault = request.last_fault
    if fault is not None and (fault.is_refusal or fault in (Fault.ERROR, Fault.GARBLED)):
        group = _second_opinion(request, group, now)
    return group


def holders(
    request: RouteRequest, holder: Target | None, fit: CandidateSet, fleet: Fleet
) -> list[Target]:
    """Where a stored response may be. Its `holder`, if known, gets it even while draining."""
    if holder is not None and not holder.worker.is_down:
        if holder.worker.id not in request.failed_workers:
            return [holder]
        if request.last_fault is not Fault.UNSUPPORTED:
            return []
    return fit.targets or [
        target
        for target in fleet.targets()
        if target.worker.id not in request.failed_workers
        and target.worker.can_serve_alone
        and not target.worker.is_down
    ]


def _second_opinion(request: RouteRequest, group: CandidateSet, now: float) -> CandidateSet:
    """A worker that refuses at once is idle, and so would be the policy's choice again."""
    if request.last_fault is Fault.INVALID and not request.prompts and group:
        longest = max(worker.context_tokens for worker in group.workers)
        group = _prefer(group, lambda worker: worker.context_tokens == longest)
    if any(worker.standing.is_proven(request.kind, now) for worker in group.workers):
        return _prefer(group, lambda worker: worker.standing.is_proven(request.kind, now))
    return _prefer(group, lambda worker: any(t.own_requests for t in worker.targets.values()))


def _prefer(group: CandidateSet, is_good: Callable[[Worker], bool]) -> CandidateSet:
    return _avoid(group, [worker for worker in group.workers if not is_good(worker)])


def _avoid(group: CandidateSet, workers: Collection[Worker]) -> CandidateSet:
    return (group.without(workers) or group) if workers else group
