"""Passes on what engines report about a request's tokens, and counts how requests are matched."""

from kvroute_router.base.metrics import Metrics
from kvroute_router.base.recent import RecentSum
from kvroute_router.base.shapes import WAYS
from kvroute_router.routing.health.self_check import Check, SelfCheck
from kvroute_router.routing.request import RouteRequest

# With these, the fault lies with one shape of request, and the chain has taken it over.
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
        matching, reason = request.matching, request.fallback_reason
        recent, counter = self._ways[matching.way if matching else "load" if reason else "router"]
        recent.add(1, now)
        counter.inc()
        if reason != "too_long":
            is_odd = matching is not None and reason in _ODD_REQUEST
            self._self_check.record("tokenized", reason is None or is_odd)
        if matching is not None and reason == "invalid_request" and matching.is_current:
            matching.report(False)

    def record(self, request: RouteRequest, check: Check, agrees: bool) -> None:
        """The pool's own check hears only of tokens that are still relied on."""
        matching = request.matching
        if matching is None:
            self._self_check.record(check, agrees)
        elif matching.is_current:
            if matching.way != "chain":
                self._self_check.record(check, agrees)
            matching.report(agrees)
            if not agrees and not matching.is_current:
                self._self_check.forget("prompt_length", "blocks_reported")
