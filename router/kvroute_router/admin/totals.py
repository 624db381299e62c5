"""The metrics that belong to the whole router, and to no one pool."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvroute_router.base.body_budget import BodyBudget
from kvroute_router.requests.usage import KINDS, Usage


class Totals:
    """Another thread may collect it."""

    def __init__(self, usage: Usage, budget: BodyBudget) -> None:
        self._usage = usage
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "kvroute_usage_tokens",
            "Tokens by the engines' count. `prompt` includes `cached`.",
            labels=("tenant", "model", "kind"),
        )
        for (tenant, model), sums in self._usage.totals.copy().items():
            for kind, total in zip(KINDS, sums, strict=True):
                tokens.add_metric((tenant.encode(errors="replace").decode(), model, kind), total)
        yield tokens
        budget = self._budget
        yield GaugeMetricFamily(
            "kvroute_body_bytes",
            "Request bodies held, out of --max-buffered-bytes.",
            budget.max_bytes - budget.free_bytes,
        )
        yield CounterMetricFamily(
            "kvroute_dropped_spare_bodies",
            "Running requests that can no longer be retried, for lack of memory.",
            budget.spares_lost,
        )
