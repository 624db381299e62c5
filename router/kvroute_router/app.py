"""One router: the pool, the dispatcher and both ports, wired to a bus."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Coroutine, Iterator

from aiohttp import web

from kvroute_common import hashing
from kvroute_common.bus import Bus
from kvroute_common.serving import listen
from kvroute_router import index
from kvroute_router.admin.decisions import DecisionApi
from kvroute_router.admin.pages import AdminPages
from kvroute_router.admin.reservations import Reservations
from kvroute_router.base.metrics import Metrics
from kvroute_router.config import RouterConfig
from kvroute_router.models.bus_link import BusLink
from kvroute_router.models.discovery import follow_dns
from kvroute_router.models.monitor import Monitor
from kvroute_router.models.probing import probe_workers
from kvroute_router.models.readiness import Readiness
from kvroute_router.prompts.service import PromptService
from kvroute_router.proxy.server import PublicServer
from kvroute_router.requests.director import Intake
from kvroute_router.routing.core import TICK_SECONDS, RoutingCore
from kvroute_router.routing.policies import load_policy
from kvroute_router.routing.state.replicas import MIN_GAP_SECONDS, Replicas
from kvroute_router.workers.dns_members import DnsMembers, host_port
from kvroute_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

SWEEP_CHECK_SECONDS = 0.25


class Router:
    """Use as `async with router.running():`, inside which `url` and `admin_url` answer."""

    def __init__(self, config: RouterConfig, bus: Bus) -> None:
        self.config = config
        self.url = self.admin_url = ""
        is_listed = config.discover_dns or config.discover_prefill_dns
        self.fleet = fleet = Fleet(
            Metrics(),
            models=config.models,
            adapters=config.adapters,
            listing=DnsMembers(config.engine) if is_listed else None,
        )
        self.core = RoutingCore(fleet, load_policy(config.policy), config.routing)
        self.readiness = Readiness(fleet, config.min_workers)
        router_id = f"{socket.gethostname()[:200]}-{secrets.token_hex(4)}"
        self._replicas = Replicas(router_id, self.core.ledger)
        self._reservations = Reservations(config.reservation_seconds)
        self._link = BusLink(bus, config.pool, fleet, self._replicas if config.share_load else None)
        self._prompts = PromptService(
            config.tokenizer, config.chat_template, self._engine_urls, config.proxy.engine_api_key
        )
        self._monitor = Monitor(router_id, self.core, self.readiness, self._prompts, bus)
        self._public = PublicServer(config.proxy, self.core, self._prompts)
        self._pages = AdminPages(
            config, self.core, self.readiness, self._monitor, self._replicas, bus
        )
        self._decisions = DecisionApi(
            self.core, Intake(self.core, self._prompts), self._reservations
        )
        fleet.on_model_source = self._prompts.use_model

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Router"]:
        """Leaving the block drains. A background task that fails ends the block with its error."""
        async with contextlib.AsyncExitStack() as stack:
            await self._open_admin_port(stack)
            stack.push_async_callback(self._prompts.close)
            await self._prompts.start()
            stack.push_async_callback(self._link.close)
            await self._link.start()
            self.readiness.on_bus_started(time.monotonic())
            port = await self._public.start(self.config.host, self.config.port)
            scheme = "https" if self.config.proxy.tls_cert else "http"
            self.url = f"{scheme}://{host_port(self.config.host, port)}"
            # The background work goes on while requests drain.
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work) for work in self._background_work()]
                try:
                    yield self
                finally:
                    await self._public.close()
                    for task in tasks:
                        task.cancel()

    async def wait_until_ready(self) -> None:
        while not self.readiness.is_ready:
            await asyncio.sleep(TICK_SECONDS)

    async def serve_until(self, stop: asyncio.Event) -> None:
        log.info("serving on %s, with the dashboard on %s", self.url, self.admin_url)
        if index.IMPLEMENTATION == hashing.IMPLEMENTATION == "native":
            log.info("the index and the hasher are native")
        else:
            log.warning("the index or the hasher runs in Python: install with a C compiler")
        # What start-up made lives for good, so the collector need not walk it again.
        gc.freeze()
        # A request makes hundreds of objects and next to no cycles.
        gc.set_threshold(20_000, 20, 20)
        await stop.wait()
        self.readiness.is_stopping = True
        self._public.end_keep_alive(self.config.shutdown_delay_seconds)
        log.info("stopping, with %d requests in flight", self.core.ledger.open_leases)
        await asyncio.sleep(self.config.shutdown_delay_seconds)

    async def _open_admin_port(self, stack: contextlib.AsyncExitStack) -> None:
        app = web.Application(client_max_size=self.config.proxy.max_body_bytes)
        app.add_routes([*self._pages.routes(), *self._decisions.routes()])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        host = self.config.admin_host or self.config.host
        port = await listen(runner, host, self.config.admin_port)
        self.admin_url = f"http://{host_port(host, port)}"
        stack.push_async_callback(runner.cleanup)

    def _background_work(self) -> Iterator[Coroutine[None, None, None]]:
        config, fleet = self.config, self.fleet
        yield self._tick()
        yield self._share_load()
        yield self._share_dispatches()
        yield self._sweep()
        yield self._monitor.run()
        yield probe_workers(fleet, config.proxy.engine_api_key)
        for name, is_prefill in ((config.discover_dns, False), (config.discover_prefill_dns, True)):
            if name is not None and fleet.listing is not None:
                yield follow_dns(fleet, fleet.listing, name, is_prefill)

    async def _tick(self) -> None:
        while True:
            if await self._link.call_roll_if_connected():
                self.readiness.on_roll_call(time.monotonic())
            now = time.monotonic()
            self.core.tick(now)
            self._reservations.expire(now)
            self._link.fetch_snapshots(now)
            self.readiness.update(self._prompts.loading, now)
            await asyncio.sleep(TICK_SECONDS)

    async def _share_load(self) -> None:
        while True:
            await self._link.share_load(time.monotonic())
            await asyncio.sleep(MIN_GAP_SECONDS if self._replicas else 10 * MIN_GAP_SECONDS)

    async def _share_dispatches(self) -> None:
        """At once, because until other replicas hear of a choice they may make the same one."""
        dispatched = asyncio.Event()
        self.core.on_dispatch = lambda: dispatched.set() if self._replicas else None
        while await dispatched.wait():
            dispatched.clear()
            await self._link.share_load(time.monotonic())

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(0 if self.fleet.sweep() else SWEEP_CHECK_SECONDS)

    def _engine_urls(self) -> list[str]:
        return [worker.url for worker in self.fleet.workers.values() if worker.state == "ready"]
