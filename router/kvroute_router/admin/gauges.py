"""Gauges, read from the state at each scrape so that none can drift or outlive a worker."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvroute_common import hashing
from kvroute_common.status import PoolStatus
from kvroute_router import index

# Metric name, the key in `/workers`, and what it means.
WORKER_GAUGES = (
    ("worker_active_requests", "active_requests", "In flight through all router replicas."),
    ("worker_queued_prefill_tokens", "queued_prefill_tokens", "Prefill sent and not yet done."),
    ("worker_waiting_requests", "waiting_requests", "The engine's own queue."),
    ("worker_kv_usage", "kv_usage", "Share of the cache held by running requests."),
    ("worker_cached_blocks", "cached_blocks", "Device blocks in this router's index."),
    ("worker_traffic_share", "traffic_share", "Its part of this router's recent requests."),
    ("worker_synced", "synced", "1 if the index is known to equal the sidecar's."),
    ("worker_complete", "complete", "1 if the sidecar has seen the engine's whole history."),
    ("worker_slowness", "slowness", "Prefill time as a multiple of the pool's average."),
)


class Gauges:
    """A frozen reading, which another thread may format."""

    def __init__(
        self,
        status: PoolStatus,
        targets: list[dict[str, Any]],
        agreement: dict[str, float],
        other_routers: int,
        is_bus_connected: bool,
        bus_dropped_messages: int,
    ) -> None:
        self._status = status
        self._targets = targets
        self._agreement = agreement
        self._other_routers = other_routers
        self._is_bus_connected = is_bus_connected
        self._bus_dropped_messages = bus_dropped_messages

    def collect(self) -> Iterator[Metric]:
        yield from self._pool_gauges()
        for name, key, text in WORKER_GAUGES:
            samples = {(t["worker"], str(t["dp_rank"])): t[key] for t in self._targets}
            yield _labelled(name, text, ("worker", "dp_rank"), samples)

    def _pool_gauges(self) -> Iterator[Metric]:
        status, health = self._status, self._status.cache_routing
        for name, text, value in (
            ("ready", "1 once the router may take traffic.", status.ready),
            ("in_flight_requests", "Open leases of this router.", status.in_flight_requests),
            ("queued_requests", "Requests held at this router.", status.queued_requests),
            ("queued_tokens", "Prefill held at this router.", status.queued_tokens),
            ("waiting_for_room", "Requests held for cache room.", status.waiting_for_room),
            ("working_set", "Tokens of active conversations over the cache.", status.working_set),
            ("router_replicas", "Routers that share their load.", self._other_routers + 1),
            ("bus_connected", "1 while NATS is connected.", self._is_bus_connected),
            ("recent_predicted_hit_rate", "Expected, lately.", status.predicted_hit_rate),
            ("recent_actual_hit_rate", "By the engines' count, lately.", status.actual_hit_rate),
        ):
            yield _labelled(name, text, (), {} if value is None else {(): value})
        states = list({t["worker"]: t["state"] for t in self._targets}.values())
        counts = {(state,): states.count(state) for state in ("ready", "draining", "unhealthy")}
        yield _labelled("workers", "Known workers.", ("state",), counts)
        yield _labelled(
            "cache_routing_ok",
            "1 while routing rests on the engines' real caches.",
            ("reason",),
            {(health.reason,): health.ok},
        )
        yield _labelled(
            "cache_room_ok",
            "1 while the caches hold the active conversations, and all of them are used.",
            ("reason",),
            {(room.reason,): room.ok} if (room := status.cache_room) else {},
        )
        yield _labelled(
            "credentials_ok",
            "1 while the keys and the certificate load whole, and engines take the router's key.",
            ("reason",),
            {(found.reason,): found.ok} if (found := status.credentials) else {},
        )
        yield _labelled(
            "self_check_agreement",
            "Share of recent predictions that engines bore out.",
            ("check",),
            {(check,): share for check, share in self._agreement.items()},
        )
        yield _labelled(
            "build_info",
            "Whether the index and the hasher are native or Python.",
            ("index", "hasher"),
            {(index.IMPLEMENTATION, hashing.IMPLEMENTATION): 1},
        )
        yield CounterMetricFamily(
            "kvroute_bus_overflow_messages",
            "Bus messages lost because the router fell behind.",
            self._bus_dropped_messages,
        )


def _labelled(
    name: str, text: str, labels: tuple[str, ...], samples: Mapping[Any, float]
) -> Metric:
    family = GaugeMetricFamily(f"kvroute_{name}", text, labels=labels)
    for values, sample in samples.items():
        family.add_metric(values, float(sample))
    return family
