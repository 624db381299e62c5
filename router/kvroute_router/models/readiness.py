"""When a starting router may take traffic. Once ready, it stays ready."""

import logging

from kvroute_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

SNAPSHOT_WAIT_SECONDS = 10.0
# Sidecars answer the roll call within this, and a router must not go ready having missed them.
ROLL_CALL_SECONDS = 0.5
# A pool can be served without NATS, so it is not waited for long.
BUS_WAIT_SECONDS = 3.0


class Readiness:
    def __init__(self, fleet: Fleet, min_workers: int) -> None:
        self.is_ready = False
        self.waiting_for = "the router to start"
        self._fleet = fleet
        self._min_workers = min_workers
        self._listens_until = float("inf")
        self._had_workers_at: float | None = None

    def on_bus_started(self, now: float) -> None:
        self._listens_until = now + BUS_WAIT_SECONDS

    def on_roll_call(self, now: float) -> None:
        self._listens_until = min(self._listens_until, now + ROLL_CALL_SECONDS)

    def update(self, is_tokenizer_loading: bool, now: float) -> None:
        if self.is_ready:
            return
        waiting_for = self._missing(is_tokenizer_loading, now)
        if waiting_for is None:
            self.is_ready = True
            log.info("ready, with %d workers", len(self._fleet.workers))
        elif waiting_for != self.waiting_for:
            self.waiting_for = waiting_for
            log.info("not ready: waiting for %s", waiting_for)

    def _missing(self, is_tokenizer_loading: bool, now: float) -> str | None:
        workers = [worker for worker in self._fleet.workers.values() if worker.state == "ready"]
        elsewhere = self._fleet.model_filter.strangers if self._fleet.model_filter else ()
        if (count := len(workers) + len(elsewhere)) < self._min_workers:
            self._had_workers_at = None
            return f"workers: it has {count} and needs {self._min_workers}"
        if self._had_workers_at is None:
            self._had_workers_at = now
        if now < self._listens_until:
            return "the sidecars to answer"
        if now - self._had_workers_at >= SNAPSHOT_WAIT_SECONDS:
            return None
        heard = (worker for worker in workers if not worker.is_silent)
        if not all(target.is_synced for worker in heard for target in worker.targets.values()):
            return "the workers' snapshots"
        return "the tokenizer" if is_tokenizer_loading else None
