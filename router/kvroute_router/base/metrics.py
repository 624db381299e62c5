"""The router's counters and histograms. No label takes a value that a client chooses."""

from enum import StrEnum
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvroute_router.base.faults import Cause, cause_of_refusal

Phase = Literal["both", "prefill", "decode"]

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OVERHEAD_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
TOKEN_BUCKETS = tuple(4**power for power in range(1, 11))
SHARE_BUCKETS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)


class Outcome(StrEnum):
    OK = "ok"
    # A 4xx, from the engine or the router, other than 429.
    CLIENT_ERROR = "client_error"
    # The client left, or the other phase of a hand-off ended.
    CANCELLED = "cancelled"
    FAILED = "failed"
    # This attempt failed and another follows, so the request is not counted yet.
    RETRIED = "retried"


class PhaseMetrics:
    """One phase's series, looked up once because a label lookup costs more than a sample."""

    def __init__(self, metrics: "Metrics", phase: Phase) -> None:
        self.outcomes: dict[Outcome, Counter] = {
            outcome: metrics.handoffs.labels(outcome)
            if phase == "prefill"
            else metrics.requests.labels(outcome, phase)
            for outcome in Outcome
            if outcome is not Outcome.RETRIED
        }
        self.outcomes[Outcome.RETRIED] = metrics.retries.labels(phase)
        self.ttft = metrics.ttft.labels(phase)
        self.inter_token = metrics.inter_token.labels(phase)
        self.input_tokens = metrics.input_tokens.labels(phase)
        self.output_tokens = metrics.output_tokens.labels(phase)
        self.dispatch = metrics.dispatch.labels(phase)
        self.predicted_hit_rate = metrics.predicted_hit_rate.labels(phase)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.label_names: dict[str, tuple[str, ...]] = {}
        self._add_request_metrics()
        self._add_routing_metrics()
        self.phases: dict[Phase, PhaseMetrics] = {
            phase: PhaseMetrics(self, phase) for phase in get_args(Phase)
        }

    def ended_requests(self) -> tuple[int, int]:
        """How many have ended, and how many of those failed."""
        (family,) = self.requests.collect()
        totals = [sample for sample in family.samples if sample.name.endswith("_total")]
        failed = (sample for sample in totals if sample.labels["outcome"] == Outcome.FAILED)
        return int(sum(each.value for each in totals)), int(sum(each.value for each in failed))

    def count_refusal(self, status: int, code: str) -> None:
        """Counts a request that the router answered itself, with no lease to count it."""
        is_failure = status >= 500 or status == 429
        self.phases["both"].outcomes[Outcome.FAILED if is_failure else Outcome.CLIENT_ERROR].inc()
        self.count_own_error(status, code)

    def count_own_error(self, status: int, code: str) -> None:
        self.refusals.labels(code).inc()
        self.count_error(cause_of_refusal(status, code))

    def count_error(self, cause: Cause, count: int = 1) -> None:
        self._errors[cause].inc(count)
        self.error_totals[cause] += count

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        self.label_names[f"kvroute_{name}"] = labels
        return Counter(f"kvroute_{name}", text, labels, registry=self.registry)

    def histogram(
        self, name: str, text: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        self.label_names[f"kvroute_{name}"] = labels
        return Histogram(f"kvroute_{name}", text, labels, registry=self.registry, buckets=buckets)

    def _add_request_metrics(self) -> None:
        counter, histogram = self.counter, self.histogram
        self.requests = counter("requests", "Requests, each counted once.", "outcome", "phase")
        self.handoffs = counter("prefill_handoffs", "Calls to the prefill pool.", "outcome")
        self.retries = counter("retries", "Failed attempts that were tried again.", "phase")
        self.refusals = counter("refusals", "Requests that the router answered itself.", "code")
        errors = counter("errors", "Failed attempts and refusals, by who was at fault.", "cause")
        self._errors = {cause: errors.labels(cause) for cause in Cause}
        self.error_totals: dict[str, int] = {cause.value: 0 for cause in Cause}
        self.ttft = histogram(
            "ttft_seconds", "From arrival to the first token.", LATENCY_BUCKETS, "phase"
        )
        self.inter_token = histogram(
            "inter_token_seconds", "Mean gap between a block's tokens.", LATENCY_BUCKETS, "phase"
        )
        self.input_tokens = histogram("input_tokens", "Prompt length.", TOKEN_BUCKETS, "phase")
        self.output_tokens = histogram("output_tokens", "Output length.", TOKEN_BUCKETS, "phase")
        self.dispatch = histogram(
            "dispatch_seconds", "From the choice to the request sent.", OVERHEAD_BUCKETS, "phase"
        )
        self.kv_transfer = histogram(
            "kv_transfer_seconds",
            "Estimated as the time from the end of prefill to the decode side's first token.",
            LATENCY_BUCKETS,
        )

    def _add_routing_metrics(self) -> None:
        counter, histogram = self.counter, self.histogram
        self.routing = histogram(
            "routing_seconds", "Tokenizing, matching and choosing a worker.", OVERHEAD_BUCKETS
        )
        self.queue_wait = histogram(
            "queue_wait_seconds", "Time that held requests spent in the queue.", LATENCY_BUCKETS
        )
        self.room_wait = histogram(
            "room_wait_seconds", "The same, for those that waited for cache room.", LATENCY_BUCKETS
        )
        self.predicted_hit_rate = histogram(
            "predicted_hit_rate", "Share of a prompt expected in the cache.", SHARE_BUCKETS, "phase"
        )
        self.fallbacks = counter("fallbacks", "Requests routed without their tokens.", "reason")
        self.matched = counter("matched_requests", "Requests, by how they were matched.", "way")
        self.self_checks = counter(
            "self_checks", "Predictions compared with what engines did.", "check", "result"
        )
        self.ejections = counter("ejections", "Workers taken out of routing after failures.")
        self.resyncs = counter("resyncs", "Snapshots wanted, by what was in doubt.", "reason")
        self.snapshot_failures = counter("snapshot_failures", "Snapshots to be asked for again.")
        self.dropped_messages = counter("dropped_messages", "Bus messages not used.", "reason")
