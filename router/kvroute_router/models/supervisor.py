"""Keeps the table's pools running as a catalog describes them. One that fails stops no other."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from kvroute_common.errors import UserError
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import Catalog, PoolSettings
from kvroute_router.models.table import ModelTable

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.1
RETRY_SECONDS = 10.0
# A pool that is slower than this to start, as when its tokenizer's hub hangs, is not waited for.
START_WAIT_SECONDS = 15.0
# A request that had found a pool just before it left may still be tokenizing.
LINGER_SECONDS = 5.0

# Gets the pool that is being replaced, if there is one.
NewPool = Callable[[PoolSettings, ModelPool | None], ModelPool]


class PoolSupervisor:
    """A changed pool starts beside the old one, and takes over once it is ready.

    Meanwhile the two are replicas of each other, so sessions and load carry over.
    """

    def __init__(self, table: ModelTable, new_pool: NewPool) -> None:
        self._table = table
        self._new_pool = new_pool
        self._tasks: set[asyncio.Task[None]] = set()
        self._started_at: float | None = None
        self._is_ready = False

    def waiting_for(self) -> str | None:
        """What keeps a starting router from taking traffic. Once nothing does, nothing will."""
        if not self._is_ready:
            if (awaited := self._awaited()) is not None:
                return awaited
            self._is_ready = True
        return None

    def _awaited(self) -> str | None:
        table = self._table
        if table.own is not None and not table.own.readiness.is_ready:
            return table.own.readiness.waiting_for
        if self._started_at is None:
            return "the router to start"
        for name, settings in table.catalog.pools.items():
            pool = table.pools.get(name)
            is_late = time.monotonic() - self._started_at > START_WAIT_SECONDS
            is_given_up = name in table.failures or (is_late and not settings.min_workers)
            if not is_given_up and not (pool and pool.readiness.is_ready):
                return f"the pool {name}"
        return None

    def apply(self, catalog: Catalog) -> None:
        table = self._table
        before, pools = table.catalog.pools, dict(catalog.pools)
        # An entry that has gone bad leaves its pool as it was.
        pools.update({name: before[name] for name in catalog.bad_pools if name in before})
        routes = {
            name: table.catalog.routes[name]
            for name in catalog.bad_routes
            if name in table.catalog.routes
        }
        for name, settings in pools.items():
            if settings == before.get(name):
                pools[name] = before[name]
            else:
                task = asyncio.create_task(self._keep(settings))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        table.catalog = catalog._replace(pools=pools, routes={**routes, **catalog.routes})
        for name in before.keys() - pools.keys():
            table.failures.pop(name, None)
            table.put(name, None)

    @contextlib.asynccontextmanager
    async def running(self, catalog: Catalog) -> AsyncIterator[None]:
        self.apply(catalog)
        self._started_at = time.monotonic()
        self._tasks.add(asyncio.create_task(self._keep_names()))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_names(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._table.index_names()
            if (own := self._table.own) is not None and own.core.fleet.model_filter is not None:
                self._add_pools(own.settings, set(own.core.fleet.model_filter.strangers.values()))

    def _add_pools(self, own: PoolSettings, models: set[str]) -> None:
        """Each further model among the workers gets its own tokenizer, queue and health."""
        pools = dict(self._table.catalog.pools)
        for model in models.difference(each.models[0] for each in pools.values()):
            name = "".join(filter(str.isprintable, model))[:200]
            while not name or name == own.pool or name in pools:
                name += "_"
            pools[name] = replace(own, pool=name, models=(model,), min_workers=0, share_load=False)
            self.apply(Catalog(pools))

    def _is_wanted(self, settings: PoolSettings) -> bool:
        return self._table.catalog.pools.get(settings.pool) is settings

    async def _keep(self, settings: PoolSettings) -> None:
        name, failures = settings.pool, self._table.failures
        while self._is_wanted(settings):
            try:
                return await self._run(settings)
            except Exception as error:
                is_users = isinstance(error, UserError)
                cause = str(error) if is_users else "it stopped with an error; see the log"
                if self._is_wanted(settings) and failures.get(name) != cause:
                    failures[name] = cause
                    log.error("the pool %s failed: %s", name, cause, exc_info=not is_users)
            await asyncio.sleep(RETRY_SECONDS)
        return None

    async def _run(self, settings: PoolSettings) -> None:
        name, table = settings.pool, self._table
        pool = self._new_pool(settings, table.pools.get(name))
        try:
            async with pool.running():
                while (
                    name in table.pools
                    and not pool.readiness.is_ready
                    and self._is_wanted(settings)
                ):
                    await asyncio.sleep(CHECK_SECONDS)
                if not self._is_wanted(settings):
                    return
                table.failures.pop(name, None)
                table.put(name, pool)
                while table.pools.get(name) is pool:
                    await asyncio.sleep(LINGER_SECONDS)
                await asyncio.sleep(LINGER_SECONDS)
                while pool.core.queue or pool.core.in_flight.open_leases:
                    await asyncio.sleep(LINGER_SECONDS)
        finally:
            if table.pools.get(name) is pool:
                table.put(name, None)
