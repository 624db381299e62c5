"""The admin port's read-only routes."""

import asyncio
import mimetypes
import time
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from kvroute_common.bus import Bus
from kvroute_common.status import PoolStatus, RoutingHealth
from kvroute_router.admin.gauges import Gauges
from kvroute_router.admin.overview import overview
from kvroute_router.admin.pools import ByPool, describe_pools
from kvroute_router.base.errors import ApiError
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.table import ModelTable
from kvroute_router.routing.status import describe_target, worker_statuses

T = TypeVar("T")

WORKERS_PER_TURN = 128
DASHBOARD_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        response = json_response({"error": error.fields}, error.status)
        response.headers.update(error.headers)
        return response


class AdminPages:
    def __init__(
        self,
        table: ModelTable,
        bus: Bus,
        credentials: Callable[[], RoutingHealth],
        waiting_for: Callable[[], str | None],
        file_problems: Callable[[], list[str]],
        totals: Collector,
    ) -> None:
        self._totals = totals
        self._waiting_for = waiting_for
        self._file_problems = file_problems
        self._credentials = credentials
        self.is_stopping = False
        self._table = table
        self._bus = bus
        folder = files(__package__) / "dashboard"
        self._dashboard_files = {file.name: file.read_bytes() for file in folder.iterdir()}
        ProcessCollector(namespace="kvroute", registry=table.metrics.registry)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._healthz),
            web.get("/readyz", self._readyz),
            web.get("/metrics", self._metrics),
            web.get("/status", self._status),
            web.get("/pools", self._pools),
            web.get("/workers", self._workers),
            web.get("/", self._dashboard_file),
            web.get("/dashboard/state", self._dashboard_state),
            web.get("/dashboard/{name}", self._dashboard_file),
        ]

    def _pool(self, request: web.Request) -> ModelPool:
        table, name = self._table, request.query.get("pool")
        if name is None and table.usual:
            name = next(iter(table.pools), None)
        if name is None:
            raise ApiError(400, "pool_required", "Add ?pool=NAME. /pools lists them.")
        if name in table.pools:
            return table.pools[name]
        cause = table.catalog.bad_pools.get(name) or table.failures.get(name)
        if cause or name in table.catalog.pools:
            raise ApiError(
                503, "pool_not_running", f"The pool is not running: {cause or 'it is starting'}."
            )
        raise ApiError(404, "pool_not_found", "There is no such pool. /pools lists them.")

    def _summary(self, pool: ModelPool) -> PoolStatus:
        return msgspec.structs.replace(pool.monitor.summary(), credentials=self._credentials())

    async def _healthz(self, request: web.Request) -> web.Response:
        return json_response({"alive": True})

    async def _readyz(self, request: web.Request) -> web.Response:
        awaited = self._waiting_for()
        if awaited is None and not self.is_stopping:
            return json_response({"ready": True})
        reason = "stopping" if self.is_stopping else f"waiting for {awaited}"
        return json_response({"ready": False, "reason": reason}, 503)

    async def _status(self, request: web.Request) -> web.Response:
        pool = self._pool(request)
        workers = await _in_slices(worker_statuses(pool.core, time.monotonic()))
        summary = self._summary(pool)
        return json_response(msgspec.structs.replace(summary, workers=tuple(workers)))

    async def _workers(self, request: web.Request) -> web.Response:
        if "pool" in request.query or self._table.only:
            return json_response({"workers": await _targets(self._pool(request))})
        pools = list(self._table.pools.items())
        rows = [{"pool": name, **row} for name, pool in pools for row in await _targets(pool)]
        return json_response({"workers": rows})

    async def _pools(self, request: web.Request) -> web.Response:
        return json_response({**describe_pools(self._table), "problems": self._file_problems()})

    async def _metrics(self, request: web.Request) -> web.Response:
        table = self._table
        collectors: list[tuple[str | None, Collector]] = [(None, self._totals)]
        if table.own is None:
            collectors.append((None, table.metrics.registry))
        for name, pool in list(table.pools.items()):
            gauges = Gauges(
                self._summary(pool),
                await _targets(pool),
                dict(pool.core.self_check.agreement().items()),
                len(pool.core.replicas),
                self._bus.connected,
                self._bus.dropped_messages,
            )
            label = None if table.only else name
            collectors += [(label, pool.core.metrics.registry), (label, gauges)]
        # Formatting a large pool's series would stall the loop.
        page = await asyncio.to_thread(generate_latest, ByPool(collectors))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _dashboard_state(self, request: web.Request) -> web.Response:
        pools, awaited = self._table.pools, self._waiting_for()
        unready = "stopping" if self.is_stopping else awaited and f"waiting for {awaited}"
        state = overview(self._table, self._summary, unready, self._file_problems())
        first = self._table.own or pools.get(min(pools, default=""))
        if pool := pools.get(request.query.get("pool", ""), first):
            requests, failed = pool.core.metrics.ended_requests()
            state |= {
                "pool": pool.settings.pool,
                "policy": pool.settings.policy,
                "models": list(pool.core.fleet.model_names),
                "status": self._summary(pool),
                "requests": requests,
                "failed": failed,
                "lost": list(pool.monitor.lost),
                "timeline": [point._asdict() for point in pool.monitor.timeline],
                "workers": await _targets(pool),
            }
        return json_response(state)

    async def _dashboard_file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._dashboard_files:
            raise web.HTTPNotFound
        return web.Response(
            body=self._dashboard_files[name],
            content_type=mimetypes.guess_type(name)[0],
            charset="utf-8",
            headers=DASHBOARD_HEADERS,
        )


async def _targets(pool: ModelPool) -> list[dict[str, Any]]:
    fleet, now = pool.core.fleet, time.monotonic()
    targets = sorted(fleet.targets(), key=lambda target: (target.worker.id, target.rank))
    return await _in_slices(describe_target(pool.core, target, now) for target in targets)


async def _in_slices(items: Iterable[T]) -> list[T]:
    """Lets requests through while a large pool is being described."""
    found = []
    for item in items:
        found.append(item)
        if len(found) % WORKERS_PER_TURN == 0:
            await asyncio.sleep(0)
    return found
