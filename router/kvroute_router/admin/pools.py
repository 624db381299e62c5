"""What the admin port says of several pools: a list, and one page of metrics."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from kvroute_router.models.pool import ModelPool
from kvroute_router.models.table import ModelTable


class ByPool:
    """Joins the collectors' families. Samples get the label `pool`, unless its name is None."""

    def __init__(self, collectors: Iterable[tuple[str | None, Collector]]) -> None:
        self._collectors = list(collectors)

    def collect(self) -> Iterator[Metric]:
        joined: dict[str, Metric] = {}
        for pool, collector in self._collectors:
            label = {} if pool is None else {"pool": pool}
            for family in collector.collect():
                empty = Metric(family.name, family.documentation, family.type)
                joined.setdefault(family.name, empty).samples += [
                    sample._replace(labels={**label, **sample.labels}) for sample in family.samples
                ]
        return iter(joined.values())


def describe_pools(table: ModelTable) -> dict[str, Any]:
    """Each backend comes with its pool's figures, so that a canary can be judged."""
    names = dict.fromkeys([*table.pools, *table.catalog.pools, *table.catalog.bad_pools])
    problems = {**table.failures, **table.catalog.bad_pools}
    pools = {
        name: {"pool": name, "problem": problems.get(name), **_figures(table.pools.get(name))}
        for name in names
    }
    routes = [
        {"name": name, "backends": [{"weight": s.weight, **pools.get(s.pool, {})} for s in shares]}
        for name, shares in table.catalog.routes.items()
    ]
    return {"pools": list(pools.values()), "routes": routes}


def _figures(pool: ModelPool | None) -> dict[str, Any]:
    if pool is None:
        return {"models": [], "ready_workers": 0}
    fleet, status = pool.core.fleet, pool.monitor.summary()
    requests, failed = pool.core.metrics.ended_requests()
    return {
        "models": list(fleet.model_names),
        "ready_workers": sum(worker.state == "ready" for worker in fleet.workers.values()),
        "requests": requests,
        "failed": failed,
        "requests_per_second": status.requests_per_second,
        "queued_requests": status.queued_requests,
        "ttft_mean_ms": status.ttft_mean_ms,
        "ttft_p90_ms": status.ttft_p90_ms,
        "hit_rate": status.actual_hit_rate,
        "cache_routing": status.cache_routing,
    }
