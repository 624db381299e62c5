"""Passes on what engines report about a request's tokens, and counts how requests are matched."""

from kvroute_router.base.kinds import WAYS
from kvroute_router.base.metrics import Metrics
from kvroute_router.base.recent import RecentSum
from kvroute_router.routing.health.self_check import Check, SelfCheck
from kvroute_router.routing.request import RouteRequest

# With these, the fault lies with one kind of request, and the chain has taken it over.
_ODD_REQUEST = ("invalid_request", "unsupported", "template")


class TokenCheck:
    def __init__(self, self_check: SelfCheck, metrics: Metrics) -> None:
        self._self_check = self_check
        self._ways = {way: (RecentSum(), metrics.matched.labels(way)) for way in (*WAYS, "load")}

    def shares(self, now: float) -> dict[str, float]:
        """Of recent requests, by how they were matched. Empty before the first."""
        counts = {way: recent.value(now) for way, (recent, _) in self._ways.items()}
        total = sum(counts.values())
        return {way: count / total for way, count in counts.items()} if total else {}

    def on_accepted(self, request: RouteRequest, now: float) -> None:
        """Only now, because a request that engines refuse too says nothing about our tokenizer."""
        trial, reason = request.trial, request.fallback_reason
        recent, counter = self._ways[trial.way if trial else "load" if reason else "router"]
        recent.add(1, now)
        counter.inc()
        if reason != "too_long":
            is_odd = trial is not None and reason in _ODD_REQUEST
            self._self_check.record("tokenized", reason is None or is_odd)
        if trial is not None and reason == "invalid_request" and trial.is_current:
            trial.report(False)

    def record(self, request: RouteRequest, check: Check, agrees: bool) -> None:
        """The pool's own check hears only of tokens that are still relied on."""
        trial = request.trial
        if trial is None:
            self._self_check.record(check, agrees)
        elif trial.is_current:
            if trial.way != "chain":
                self._self_check.record(check, agrees)
            trial.report(agrees)
            if not agrees and not trial.is_current:
                self._self_check.forget("prompt_length", "blocks_reported")
