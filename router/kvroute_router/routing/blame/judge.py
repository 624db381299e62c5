"""Finds who is at fault by comparing one request across workers.

A failure alone proves little. If another worker then serves the request, the first was at fault.
If the other fails it too, the request was, and no worker's standing suffers.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kvroute_router.base.faults import ANY_KIND, Cause, Fault, Kind
from kvroute_router.routing.blame.quarantine import Quarantine
from kvroute_router.routing.blame.trials import Trials
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.request import RouteRequest
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.standing import RECENT_SECONDS
from kvroute_router.workers.worker import Worker

log = logging.getLogger(__name__)

# Retries that fail too add at most this share to the load, beyond a burst.
RETRY_SHARE = 0.2
RETRY_BURST = 100.0
# A retry that outlasts the failure by this much, and twice over, counts as served.
OUTLAST_SECONDS = 1.0
# No engine is too busy to take a single request in this long while it shows no output.
FULL_FOR_TOO_LONG_SECONDS = 20.0


class _Failure(NamedTuple):
    lease: Lease
    fault: Fault
    seconds: float
    # Its worker had been serving such requests.
    was_proven: bool


@dataclass(slots=True)
class _Case:
    """A request's failures that still await a second opinion."""

    failures: list[_Failure] = field(default_factory=list)
    retry: Lease | None = None


class Judge:
    def __init__(self, fleet: Fleet, trials: Trials) -> None:
        self.quarantine = Quarantine()
        # Where requests run that were there when an engine crashed.
        self.suspects = Counter[Worker]()
        self._suspect_leases: set[Lease] = set()
        self._fleet = fleet
        self._trials = trials
        self._cases: dict[RouteRequest, _Case] = {}
        self._spare_retries = RETRY_BURST

    def on_start(self, lease: Lease) -> None:
        request = lease.request
        if not request.failed_workers:
            self._spare_retries = min(RETRY_BURST, self._spare_retries + RETRY_SHARE)
        elif case := self._cases.get(request):
            case.retry = lease
        if self.quarantine.has_crashed(request.fingerprint):
            self._suspect_leases.add(lease)
            self.suspects[lease.worker] += 1

    def on_served(self, lease: Lease, now: float) -> None:
        """The first token has come, or the whole reply."""
        request = lease.request
        if request.is_lookup:
            lease.worker.standing.on_answered(request.kind, now)
        else:
            lease.worker.standing.on_served(request.kind, lease.started_at, now)
        if request.failed_workers and lease.phase != "prefill":
            for failure in self._cases.pop(request, _Case()).failures:
                self._convict(failure.lease, failure.fault, now)

    def on_release(self, lease: Lease, is_ok: bool) -> None:
        if lease in self._suspect_leases:
            self._suspect_leases.remove(lease)
            self.suspects -= Counter([lease.worker])
        if is_ok and lease.phase != "prefill" and self.quarantine.records:
            self.quarantine.clear(lease.request.fingerprint)

    def on_failure(self, lease: Lease, fault: Fault, now: float) -> bool:
        """Returns whether another worker is worth trying. If none is tried, `close` must follow."""
        request, standing = lease.request, lease.worker.standing
        is_wasted_retry = request.last_fault is not None and not fault.is_refusal
        request.last_fault = fault
        if request.is_miss(fault):
            return True
        if fault in (Fault.UNREACHABLE, Fault.LOCKED):
            if fault is Fault.UNREACHABLE:
                standing.died_at = now
            self._convict(lease, fault, now)
            return True
        self._spare_retries = max(self._spare_retries - is_wasted_retry, 0.0)
        if fault is Fault.FULL:
            self._on_full(lease, now)
            return self._spare_retries >= 1
        case = self._cases.setdefault(request, _Case())
        case.retry = None
        is_proven = standing.is_proven(request.kind, now)
        case.failures.append(_Failure(lease, fault, now - lease.started_at, is_proven))
        if fault.is_refusal:
            return self._is_refusal_in_doubt(case, lease)
        return self._may_do_no_harm(case, lease, fault, now) and self._spare_retries >= 1

    def close(self, request: RouteRequest, now: float) -> None:
        """The request has ended unserved, so what is known now is all there will be."""
        failures = self._cases.pop(request, _Case()).failures
        broken = [failure for failure in failures if not failure.fault.is_refusal]
        for failure in failures:
            if failure.fault.is_refusal:
                is_denied = failure.fault is Fault.DENIED
                self._count(Cause.BAD_CLIENT if is_denied else Cause.BAD_REQUEST)
        if not broken:
            # With no second opinion, as behind a gateway, only a trial can show a sick worker.
            if len(failures) == 1 and not _is_too_long(lease := failures[0].lease):
                self._trials.suspect(lease.target, request.kind)
            return
        record = self.quarantine.records.get(request.fingerprint)
        if len(broken) > 1 or (record and (len(record.workers) > 1 or record.has_crashed_enough)):
            self.quarantine.hold(request.fingerprint, now)
            is_pool_serving = self._has_peer_served(None, now - RECENT_SECONDS)
            self._count(Cause.BAD_REQUEST if is_pool_serving else Cause.UNCLEAR, len(broken))
            return
        # With no second opinion on the request, the worker is compared with its peers instead.
        lease, fault = broken[0][:2]
        since = max(lease.worker.standing.struck_at, now - RECENT_SECONDS)
        is_new = record is None or record.failures == 1
        if is_new and self._has_peer_served(lease.worker, since):
            self._convict(lease, fault, now)
        else:
            self._count(Cause.UNCLEAR)
            self._trials.suspect(lease.target, request.kind)

    def tick(self, now: float) -> None:
        self.quarantine.tick(now)
        # A reply that is not streamed may take minutes, and the verdict should not.
        for case in list(self._cases.values()):
            if case.retry is not None and not case.retry.is_ended:
                took = max(failure.seconds for failure in case.failures)
                if now - case.retry.started_at > OUTLAST_SECONDS + 2 * took:
                    for failure in self._cases.pop(case.retry.request).failures:
                        self._convict(failure.lease, failure.fault, now)

    def _is_refusal_in_doubt(self, case: _Case, lease: Lease) -> bool:
        refusals = [failure for failure in case.failures if failure.fault.is_refusal]
        if len(refusals) == 1:
            return not _is_too_long(lease)
        # Half of a pool may lack a route or a key during a rollout.
        return refusals[-1].fault is not Fault.INVALID and not refusals[-1].was_proven

    def _may_do_no_harm(self, case: _Case, lease: Lease, fault: Fault, now: float) -> bool:
        standing = lease.worker.standing
        record = self.quarantine.note(lease.request.fingerprint, lease.worker.id, now)
        was_in_doubt = 0 <= lease.started_at - standing.struck_at < RECENT_SECONDS
        if fault.may_be_a_death and not was_in_doubt:
            self.quarantine.note_crash(record, standing, lease.started_at, now)
        # The last resorts remain: a stream that goes on where it broke, and no hand-off at all.
        if not record.rounds and (lease.phase == "prefill" or lease.prefilled_at is not None):
            return True
        witnesses = sum(f.was_proven and not f.fault.is_refusal for f in case.failures)
        return not (record.has_crashed_enough or record.rounds or witnesses > 1)

    def _on_full(self, lease: Lease, now: float) -> None:
        standing = lease.worker.standing
        self._count(Cause.FULL_WORKER)
        is_still_full = now < standing.pause.until + FULL_FOR_TOO_LONG_SECONDS
        if standing.full_since is None or not is_still_full:
            standing.full_since = now
        standing.pause.begin(now)
        self._fleet.restricted.add(lease.worker)
        if now - max(standing.full_since, lease.target.active_at) > FULL_FOR_TOO_LONG_SECONDS:
            self._trials.suspect(lease.target, lease.request.kind)

    def _convict(self, lease: Lease, fault: Fault, now: float) -> None:
        worker = lease.worker
        self._count(Cause.SICK_WORKER)
        # A worker may refuse, or trip over, only what it was not set up for.
        is_specific = fault.is_refusal or (fault is Fault.ERROR and lease.prefilled_at is None)
        kind = lease.request.kind if is_specific else ANY_KIND
        if worker.standing.ejected_for:
            return
        is_out = worker.standing.strike(kind, now)
        if is_out and not (kind == ANY_KIND and self._fleet.eject(worker, fault, now)):
            self._bar(worker, kind, fault, now)
        self._trials.suspect(lease.target, lease.request.kind)

    def _bar(self, worker: Worker, kind: Kind, fault: Fault, now: float) -> None:
        if not worker.standing.is_barred(kind, now):
            log.warning("worker %s fails what its peers serve (%s): %s", worker.id, fault, kind)
            worker.standing.bar(kind, now)
            self._fleet.restricted.add(worker)

    def _has_peer_served(self, worker: Worker | None, since: float) -> bool:
        peers = self._fleet.workers.values()
        return any(peer is not worker and peer.standing.served_at >= since for peer in peers)

    def _count(self, cause: Cause, count: int = 1) -> None:
        self._fleet.metrics.count_error(cause, count)


def _is_too_long(lease: Lease) -> bool:
    """It went to a worker with too short a context only because none has a longer one."""
    return lease.request.needed_context > lease.worker.context_tokens
