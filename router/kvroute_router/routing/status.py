"""Describes the pool, for `/status`, `/workers` and the autoscaler."""

from collections.abc import Iterator
from typing import Any

from kvroute_common.status import PoolStatus, RoutingHealth, WorkerStatus
from kvroute_common.wire import Tier
from kvroute_router.routing.core import RoutingCore
from kvroute_router.workers import loads
from kvroute_router.workers.worker import Target


def pool_status(
    core: RoutingCore,
    now: float,
    is_ready: bool = True,
    health: RoutingHealth | None = None,
    with_workers: bool = True,
) -> PoolStatus:
    fleet, traffic = core.fleet, core.traffic
    ttfts = traffic.recent_ttfts(now)
    counted_hit_rate = fleet.hit_rate.value
    is_idle = not core.in_flight.open_leases and not core.queue
    busy_at, working_set = core.last_busy_at, core.cache_use.working_set()
    return PoolStatus(
        router=core.replicas.router_id,
        ready=is_ready,
        workers=tuple(worker_statuses(core, now)) if with_workers else (),
        queued_requests=len(core.queue),
        queued_tokens=core.queue.prefill_tokens,
        in_flight_requests=core.in_flight.open_leases,
        idle_seconds=now - busy_at if is_idle and busy_at is not None else 0.0,
        requests_per_second=traffic.requests.per_second(now),
        prompt_tokens_per_second=traffic.prompt_tokens.per_second(now),
        predicted_hit_rate=traffic.predicted_hit_rate.value,
        actual_hit_rate=(
            traffic.reported_hit_rate.value if counted_hit_rate is None else counted_hit_rate
        ),
        ttft_mean_ms=1000 * sum(ttfts) / len(ttfts) if ttfts else None,
        ttft_p90_ms=1000 * ttfts[len(ttfts) * 9 // 10] if ttfts else None,
        errors=dict(core.metrics.error_totals),
        matched_by=core.token_check.shares(now),
        cache_routing=health or RoutingHealth(),
        working_set=working_set,
        return_chance=core.cache_use.return_chance,
        waiting_for_room=core.queue.waiting_for_room,
        cache_room=None if working_set is None else core.cache_room.health,
    )


def describe_target(core: RoutingCore, target: Target, now: float) -> dict[str, Any]:
    worker, figures = target.worker, core.fleet.loads.values[:, target.slot].tolist()
    return {
        "worker": worker.id,
        "dp_rank": target.rank,
        "url": worker.url,
        "engine": worker.engine,
        "role": worker.role,
        "state": worker.state,
        "ejected_for": worker.standing.ejected_for,
        "cannot_serve": list(map(str, worker.standing.barred)),
        "synced": target.is_synced,
        "complete": target.is_complete,
        "routing": target.routing,
        "problem": worker.info.problem,
        "block_size": worker.info.block_size,
        "capacity_blocks": target.capacity_blocks,
        "cached_blocks": target.copy.block_count(),
        "host_blocks": target.copy.block_count(Tier.HOST),
        "disk_blocks": target.copy.block_count(Tier.DISK),
        "traffic_share": round(core.traffic.share(target, now), 4),
        "active_requests": int(figures[loads.ACTIVE_REQUESTS]),
        "queued_prefill_tokens": int(figures[loads.PREFILL_TOKENS]),
        "running_requests": target.load.running_requests or 0,
        "waiting_requests": target.load.waiting_requests or 0,
        "kv_usage": target.load.kv_usage or 0.0,
        "preemptions": target.load.preemptions,
        "prefix_hit_rate": target.load.prefix_hit_rate,
        "slowness": round(figures[loads.SLOWNESS], 3),
    }


def worker_statuses(core: RoutingCore, now: float) -> Iterator[WorkerStatus]:
    traffic = core.traffic
    figures = [loads.ACTIVE_REQUESTS, loads.PREFILL_TOKENS, loads.PREFILL_BUSY]
    active, prefill, busy = core.fleet.loads.values[figures].tolist()
    # Listed first, because a caller may let other work run between workers.
    members = [(w, list(w.targets.values())) for w in core.fleet.workers.values()]
    for worker, targets in members:
        waiting = [t.load.waiting_requests for t in targets if t.load.waiting_requests is not None]
        usage = [t.load.kv_usage for t in targets if t.load.kv_usage is not None]
        yield WorkerStatus(
            worker=worker.id,
            url=worker.url,
            role=worker.role,
            state=worker.state,
            ranks=len(targets),
            adapters=worker.info.adapters if worker.info.models else None,
            pending_adapters=worker.info.pending_adapters,
            active_requests=int(sum(active[target.slot] for target in targets)),
            waiting_requests=sum(waiting) if waiting else None,
            queued_prefill_tokens=int(sum(prefill[target.slot] for target in targets)),
            prefill_busy=sum(busy[target.slot] for target in targets) / max(1, len(targets)),
            kv_usage=sum(usage) / len(usage) if usage else None,
            unique_hit_tokens=sum(traffic.unique_hit_tokens(target, now) for target in targets),
            traffic_share=sum(traffic.share(target, now) for target in targets),
        )
