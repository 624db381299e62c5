"""The Prometheus series that all dialects share: the process's start, and the mocker's own."""

import time
from collections.abc import Callable, Iterable, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from kvroute_mocker.driver import Driver

Labels = dict[str, str]
Rows = Iterable[tuple[Labels, float | None]]


def family(name: str, text: str, rows: Rows) -> Metric:
    """A counter if the name ends in _total, else a gauge."""
    is_counter = name.endswith("_total")
    metric = Metric(name.removesuffix("_total"), text, "counter" if is_counter else "gauge")
    for labels, value in rows:
        metric.add_sample(name, labels, value or 0)
    return metric


def per_rank(
    labels: list[Labels], series: Callable[[int], Mapping[str, tuple[str, float | None]]]
) -> list[Metric]:
    """`series(rank)` maps each name to its description and that rank's value."""
    ranks = [series(rank) for rank in range(len(labels))]
    return [
        family(name, text, zip(labels, (rank[name][1] for rank in ranks), strict=True))
        for name, (text, _) in ranks[0].items()
    ]


class Exporter(Collector):
    def __init__(self, driver: Driver, engine_series: Callable[[], Iterable[Metric]]) -> None:
        # Not the process's, so that a mocker restarted within one looks like a new engine.
        self.started_at = time.time()
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        self._driver = driver
        self._engine_series = engine_series

    async def handle(self, http: web.Request) -> web.Response:
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        body = generate_latest(self.registry)
        return web.Response(body=body, headers={"Content-Type": content_type})

    def collect(self) -> Iterable[Metric]:
        yield family("process_start_time_seconds", "Start time.", [({}, self.started_at)])
        yield from self._engine_series()
        labels = [{"dp_rank": str(rank)} for rank in range(len(self._driver.totals))]
        yield from per_rank(labels, self._own_series)

    def _own_series(self, rank: int) -> dict[str, tuple[str, float]]:
        scheduler, totals = self._driver.engine.ranks[rank], self._driver.totals[rank]
        last, passes = totals.last_pass, totals.last_pass.passes or 1
        series = {
            "held_blocks": ("Blocks kept for a decode worker.", scheduler.held_blocks),
            "requests": ("Sequences in any stage, held ones included.", len(scheduler.requests)),
            "passes_total": ("Passes run.", totals.passes),
            "pass_prefill_tokens": ("Prefill tokens in the last pass.", last.prefill_tokens),
            "pass_decode_tokens": ("Decode tokens in the last pass.", last.decode_tokens / passes),
            "pass_batch_size": ("Sequences in the last pass.", last.batch_size),
            "pass_queued_requests": ("Sequences left out of the last pass.", last.queued_requests),
            "pass_seconds": ("Duration of the last pass.", last.seconds / passes),
        }
        return {f"kvroute_mocker_{name}": entry for name, entry in series.items()}
