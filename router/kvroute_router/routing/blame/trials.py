"""Compares a worker with its peers, by having both run a request of a few tokens.

A health check says little: it passes on an engine that refuses everything or has hung. So a trial
decides whether a suspect is ejected, and whether an ejected worker comes back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from kvroute_router.base.faults import ANY_KIND, Fault, Kind
from kvroute_router.routing.lease import Lease
from kvroute_router.routing.state.latency import LatencyModel
from kvroute_router.workers import loads
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Target, Worker

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"

# A busy worker is suspect after this long with no output, plus twice what its prefill should take.
QUIET_SECONDS = 8.0
# Attention makes a long prefill slower than an estimate from short ones, by once more for each:
ATTENTION_TOKENS = 65_536
TIMEOUT_SECONDS = 5.0
PROMPT_SECONDS = 1.0
# The least time from a worker's trial to its next.
GAP_SECONDS = 2.0
GAP_WHILE_EJECTED_SECONDS = 4.0
# Time in which the router itself did not run counts against no worker.
LONGEST_STEP_SECONDS = 1.0


class Running(Protocol):
    lease: Lease | None
    prefill: Lease | None


class Trial(NamedTuple):
    """Run it on `target`, and on `witness` only if that fails."""

    target: Target
    witness: Target | None
    path: str
    model: str | None
    began_at: float


@dataclass(slots=True)
class _Quiet:
    since: float
    patience_seconds: float
    # Only while it had requests.
    seconds: float = 0.0


class Trials:
    def __init__(self, fleet: Fleet, latency: LatencyModel) -> None:
        self.running: set[Running] = set()
        self._fleet = fleet
        self._latency = latency
        self._quiet: dict[Target, _Quiet] = {}
        self._wanted: dict[Worker, tuple[Target, Kind]] = {}
        # When a worker may have its next trial: never, while one is running.
        self._next_at: dict[Worker, float] = {}
        self._ticked_at, self._scan_at = inf, -inf

    @property
    def are_wanted(self) -> bool:
        return bool(self._wanted)

    def suspect(self, target: Target, kind: Kind) -> None:
        if not target.is_removed:
            self._wanted.setdefault(target.worker, (target, kind))

    def tick(self, loaded: Iterable[Target], now: float) -> None:
        """Looks for targets that have requests and make no progress."""
        step, self._ticked_at = min(max(now - self._ticked_at, 0.0), LONGEST_STEP_SECONDS), now
        if now >= self._scan_at:
            self._scan_at = now + GAP_SECONDS
            self._look_for_lost_requests(now)
        for target in loaded:
            quiet = self._quiet.get(target)
            if quiet is None or quiet.since < target.active_at or not quiet.seconds:
                tokens = float(self._fleet.loads.values[loads.PREFILL_TOKENS, target.slot])
                quiet = self._quiet[target] = _Quiet(now, self._patience_seconds(target, tokens))
            quiet.seconds += step
            if quiet.seconds <= quiet.patience_seconds:
                continue
            next_at = self._next_at.get(target.worker, -inf)
            if now >= next_at:
                self._on_quiet(target, quiet, now)
            elif next_at == inf and quiet.seconds > quiet.patience_seconds + PROMPT_SECONDS:
                # It is slow to answer its trial, so new requests are better off elsewhere.
                target.worker.standing.pause.begin(now)
                self._fleet.restricted.add(target.worker)

    def due(self, now: float) -> list[Trial]:
        """The trials to start now. Each must be followed by `on_result`."""
        trials = []
        for worker, (target, kind) in list(self._wanted.items()):
            standing = worker.standing
            ejected_until = standing.ejection.until if standing.ejected_for else -inf
            if now < max(self._next_at.get(worker, -inf), ejected_until):
                continue
            if worker.reported_state != "ready":
                if not standing.ejected_for:
                    del self._wanted[worker]
                continue
            trial = self._prepare(target, kind, now)
            self._next_at[worker] = inf
            if worker.can_serve_alone and (trial.witness or standing.ejected_for):
                trials.append(trial)
            else:
                self.on_result(trial, Fault.UNSUPPORTED, Fault.UNSUPPORTED, now)
        return trials

    def on_result(
        self, trial: Trial, fault: Fault | None, witness_fault: Fault | None, now: float
    ) -> None:
        """None for a side that passed or was not asked."""
        target, worker = trial.target, trial.target.worker
        if worker not in self._next_at:
            return
        standing = worker.standing
        is_busy = fault in (Fault.STALLED, Fault.FULL)
        # What fails alike on a peer, such as for want of a key, says nothing about this worker.
        is_void = fault is not None and (
            (fault is witness_fault and not is_busy) or (not trial.witness and fault.is_refusal)
        )
        is_out = standing.ejected_for is not None
        if fault is None:
            target.progress_at = now
        if is_out:
            is_due = trial.began_at >= standing.ejection.until
            if is_due and (standing.on_trial(has_passed=fault is None) or is_void):
                self._fleet.readmit(worker, fault is None, now)
                is_out = False
        elif fault is not None:
            if witness_fault is None and (not is_busy or target.active_at < trial.began_at):
                is_out = True
            elif (
                not witness_fault
                and fault is Fault.STALLED
                and _has_skipped(target, trial.began_at)
            ):
                # Its streams that flow are left to end.
                is_out, target.stalled_at = True, now - PROMPT_SECONDS
            elif self._is_outrun(target):
                is_out, fault = True, Fault.STALLED
            if is_out and not self._fleet.eject(worker, fault, now):
                standing.bar(ANY_KIND, now)
                self._fleet.restricted.add(worker)
        if is_out:
            self._mark_stalled(worker, now)
        if standing.ejected_for:
            self._next_at[worker] = now + (GAP_WHILE_EJECTED_SECONDS if fault else 0.0)
        else:
            self._next_at[worker] = now + GAP_SECONDS
            self._wanted.pop(worker, None)

    def forget(self, target: Target) -> None:
        worker = target.worker
        self._quiet.pop(target, None)
        wanted = self._wanted.pop(worker, None)
        if not worker.targets:
            self._next_at.pop(worker, None)
        elif wanted:
            self._wanted[worker] = (next(iter(worker.targets.values())), wanted[1])

    def _patience_seconds(self, target: Target, prefill_tokens: float) -> float:
        margin = 2 + prefill_tokens / ATTENTION_TOKENS
        pairs = float(self._fleet.loads.values[loads.PREFILL_PAIRS, target.slot])
        seconds = self._latency.estimate_seconds(target, prefill_tokens, pairs)
        return QUIET_SECONDS + margin * seconds

    def _look_for_lost_requests(self, now: float) -> None:
        """A worker may hang on some requests and serve the rest."""
        for each in self.running:
            lease = each.lease
            if lease is None or lease.prefilled_at is not None or lease.phase != "both":
                continue
            if lease.request.is_streaming and _has_skipped(lease.target, lease.started_at):
                patience_seconds = self._patience_seconds(lease.target, lease.work.tokens)
                if now - lease.started_at > patience_seconds:
                    self.suspect(lease.target, lease.request.kind)

    def _on_quiet(self, target: Target, quiet: _Quiet, now: float) -> None:
        leases = self._awaited(target)
        times = 1
        if any(lease.request.last_fault is Fault.STALLED for lease in leases):
            # Silence on two workers more likely means a prompt that takes this long.
            times = 8
        elif target.worker.is_silent and not any(map(_shows_progress, leases)):
            # With no sidecar to report progress, a whole reply shows none until it ends.
            times = 3
        if leases and quiet.seconds > times * quiet.patience_seconds:
            self.suspect(target, leases[0].request.kind)
        else:
            self._next_at[target.worker] = now + GAP_SECONDS

    def _awaited(self, target: Target) -> list[Lease]:
        """The decode side of a hand-off owes nothing while the prefill side is at work."""
        leases = (
            each.prefill if each.prefill and not each.prefill.is_ended else each.lease
            for each in self.running
        )
        return [lease for lease in leases if lease and lease.target is target]

    def _is_outrun(self, target: Target) -> bool:
        """For when no trial can tell: it is long overdue, and a peer has served a later request."""
        quiet = self._quiet.get(target)
        if quiet is None or quiet.since < target.active_at:
            return False
        peers = [peer for peer in self._fleet.workers.values() if peer is not target.worker]
        return (
            quiet.seconds > 2 * quiet.patience_seconds
            and any(peer.standing.served_sent_at > quiet.since for peer in peers)
            and any(map(_shows_progress, self._awaited(target)))
        )

    def _mark_stalled(self, worker: Worker, now: float) -> None:
        """Tells front ends to move the requests that wait there."""
        for target in worker.targets.values():
            quiet = self._quiet.get(target)
            if quiet and quiet.since >= target.active_at and quiet.seconds > quiet.patience_seconds:
                target.stalled_at = worker.standing.died_at = now
                del self._quiet[target]

    def _prepare(self, target: Target, kind: Kind, now: float) -> Trial:
        worker = target.worker
        model = next(iter(worker.info.models), kind.model)
        # A route that it has served before shows sickness, where another might only be missing.
        served = filter(worker.standing.has_served, (COMPLETIONS, CHAT, EMBEDDINGS))
        path = next(served, CHAT if kind.path == CHAT else COMPLETIONS)
        group = self._fleet.groups.candidates("whole", model)
        peers = [peer for peer in group.targets if peer.worker is not worker]
        witness = max(peers, key=_trust, default=None)
        return Trial(target, witness, path, model, now)


def _trust(target: Target) -> tuple[float, float]:
    standing = target.worker.standing
    return standing.served_sent_at, -standing.struck_at


def _has_skipped(target: Target, sent_at: float) -> bool:
    """Whether a request sent at that time is not just waiting its turn: later ones had theirs."""
    is_overtaken = target.worker.standing.served_sent_at > sent_at + PROMPT_SECONDS
    return is_overtaken and len(target.worker.targets) == 1 and not target.load.waiting_requests


def _shows_progress(lease: Lease) -> bool:
    """Whether a worker that runs this request is bound to show it."""
    return lease.request.is_streaming or lease.phase == "prefill" or lease.expects_report
