"""One pool's load at one moment, from the routers' reports."""

from collections.abc import Sequence
from typing import NamedTuple

from kvroute_common.status import CONVERSATIONAL_CHANCE, PoolStatus, WorkerStatus
from kvroute_common.wire import Role
from kvroute_operator.spec import Autoscaling


class Load(NamedTuple):
    time: float
    ready: int
    running: int
    # At the routers, and at the engines.
    held: int
    queued: int
    dispatched_per_second: float
    # The work being done, in workers at their targets, and the figure that is nearest its target.
    work: float
    cause: str
    # More is waiting than the targets allow.
    full: bool
    # The TTFT target is missed, with enough prefill going on that more workers would help.
    slow: bool
    # A worker with requests has not said how much KV memory they hold.
    partial: bool

    @property
    def waiting(self) -> int:
        return self.held + self.queued


def pool_workers(routers: Sequence[PoolStatus], role: Role) -> list[WorkerStatus]:
    """The pool's ready workers, each as the router that sees it busiest reports it."""
    reports = [each for router in routers for each in router.workers if each.state == "ready"]
    ours = [each for each in reports if (each.role == "prefill") == (role == "prefill")]
    ours.sort(key=lambda each: (each.active_requests, each.prefill_busy))
    return list({each.worker: each for each in ours}.values())


def _caches_needed(routers: Sequence[PoolStatus], role: Role) -> float:
    """Workers' worth of active conversations. A router that has just started knows of fewer."""
    return max(
        (
            (router.working_set or 0) * len(pool_workers([router], role))
            for router in routers
            if router.return_chance is None or router.return_chance >= CONVERSATIONAL_CHANCE
        ),
        default=0.0,
    )


def measure(policy: Autoscaling, routers: Sequence[PoolStatus], role: Role, now: float) -> Load:
    workers = pool_workers(routers, role)
    prefills, decodes = role != "decode", role != "prefill"
    queued = sum(each.waiting_requests or 0 for each in workers)
    running = max(0, sum(each.active_requests for each in workers) - queued)
    held = queued_tokens = 0
    busy = sum(each.prefill_busy for each in workers) / policy.target_prefill_busy
    work = {}
    if prefills:
        held = sum(router.queued_requests for router in routers)
        queued_tokens = sum(router.queued_tokens for router in routers)
        queued_tokens += sum(each.queued_prefill_tokens for each in workers)
        work["prefill time"] = busy
        work["the working set"] = _caches_needed(routers, role) / policy.target_working_set
    if decodes:
        work["KV usage"] = sum(each.kv_usage or 0 for each in workers) / policy.target_kv_usage
    if policy.target_active_requests:
        work["running requests"] = running / policy.target_active_requests
    ttft_ms = max((router.ttft_p90_ms or 0 for router in routers), default=0)
    late = policy.target_ttft_ms is not None and ttft_ms > policy.target_ttft_ms
    cause = max(work, key=lambda name: work[name])
    return Load(
        time=now,
        ready=len(workers),
        running=running,
        held=held,
        queued=queued,
        dispatched_per_second=sum(router.requests_per_second for router in routers),
        work=work[cause],
        cause=cause,
        full=held + queued > policy.target_queued_requests * len(workers)
        or queued_tokens > policy.target_queued_tokens * len(workers),
        slow=prefills and late and busy > len(workers) / 2,
        partial=decodes and any(each.kv_usage is None and each.active_requests for each in workers),
    )
