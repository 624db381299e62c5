"""One router: its pools and both ports, wired to a bus."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from kvroute_common import hashing
from kvroute_common.bus import Bus
from kvroute_common.errors import UserError
from kvroute_common.hosts import host_port
from kvroute_common.serving import listen
from kvroute_common.subjects import Subjects
from kvroute_router import index, models_file
from kvroute_router.admin.decisions import DecisionApi
from kvroute_router.admin.pages import AdminPages, errors_as_json
from kvroute_router.admin.reservations import Reservations
from kvroute_router.admin.totals import Totals
from kvroute_router.base.reloaded import RELOAD_SECONDS, Reloaded
from kvroute_router.config import RouterConfig
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import Catalog, PoolSettings
from kvroute_router.models.supervisor import PoolSupervisor
from kvroute_router.models.table import ModelTable
from kvroute_router.proxy.server import PublicServer
from kvroute_router.recording.recorder import TraceRecorder
from kvroute_router.requests.director import Director
from kvroute_router.requests.rate_link import share_rates
from kvroute_router.routing.core import HOUSEKEEPING_SECONDS, TICK_SECONDS
from kvroute_router.routing.policies import load_policy

log = logging.getLogger(__name__)


class Router:
    """Use as `async with router.running():`, inside which `url` and `admin_url` answer."""

    def __init__(self, config: RouterConfig, bus: Bus) -> None:
        self.config = config
        self.url = self.admin_url = ""
        self.picker_port: int | None = None
        self._bus = bus
        self._models_file: Reloaded[Catalog] | None = None
        if config.models_file is None:
            self.table = ModelTable(self._new_pool(config, None))
        else:
            self.table = ModelTable()
            self._models_file = Reloaded("the models", [config.models_file], self._read_models)
        self.pools = PoolSupervisor(self.table, self._new_pool)
        self._recorder = TraceRecorder(config.record_trace) if config.record_trace else None
        self._director = director = Director(self.table, self._recorder)
        self._public = PublicServer(
            config.proxy, director, lambda: self.pools.waiting_for() is None
        )
        self._pages = AdminPages(
            self.table,
            bus,
            self._public.credentials.health,
            self.pools.waiting_for,
            self._file_problems,
            Totals(director.usage, self._public.budget),
        )
        self._reservations = Reservations(config.reservation_seconds)
        self._decisions = DecisionApi(director, self._reservations, self._public.budget)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Router"]:
        """Leaving the block drains. A background task that fails ends the block with its error."""
        async with contextlib.AsyncExitStack() as stack:
            await self._open_admin_port(stack)
            stack.push_async_callback(self._bus.close)
            await self._bus.start()
            if self._recorder is not None:
                subject = Subjects(self.config.pool).trace_key
                await stack.enter_async_context(self._recorder.running(self._bus, subject))
            # The pools' background work goes on while requests drain.
            if self.table.own is not None:
                await stack.enter_async_context(self.table.own.running())
            file = self._models_file
            await stack.enter_async_context(self.pools.running(file.value if file else Catalog()))
            if file is not None:
                stack.callback(asyncio.create_task(self._follow(file)).cancel)
            stack.callback(asyncio.create_task(self._reservations.keep_expiring()).cancel)
            if self.config.proxy.api_keys_file:
                sharing = asyncio.create_task(share_rates(self._director.usage, self._bus))
                stack.callback(sharing.cancel)
            port = await self._public.start(self.config.host, self.config.port)
            stack.push_async_callback(self._public.close)
            if self.config.picker_port is not None:
                await self._open_picker_port(stack, self.config.picker_port)
            scheme = "https" if self.config.proxy.tls_cert else "http"
            self.url = f"{scheme}://{host_port(self.config.host, port)}"
            yield self

    async def wait_until_ready(self) -> None:
        while self.pools.waiting_for() is not None:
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
        self._pages.is_stopping = True
        self._public.end_keep_alive(self.config.shutdown_delay_seconds)
        in_flight = sum(pool.core.in_flight.open_leases for pool in self.table.pools.values())
        log.info("stopping, with %d requests in flight", in_flight)
        await asyncio.sleep(self.config.shutdown_delay_seconds)

    def _new_pool(self, settings: PoolSettings, replaced: ModelPool | None) -> ModelPool:
        return ModelPool(
            settings,
            load_policy(settings.policy),
            self._bus,
            f"{socket.gethostname()[:200]}-{secrets.token_hex(4)}",
            self.config.proxy.engine_keys,
            replaced.core.metrics if replaced else None,
            # Dozens of pools that all ticked at the full rate would take much of a core.
            HOUSEKEEPING_SECONDS if self.config.models_file else TICK_SECONDS,
        )

    def _read_models(self, content: bytes) -> Catalog:
        catalog = models_file.read_catalog(content, self.config)
        for problem in models_file.problems(catalog):
            log.error("in %s, %s", self.config.models_file, problem)
        return catalog

    def _file_problems(self) -> list[str]:
        file = self._models_file
        return [*filter(None, [file.problem]), *models_file.problems(file.value)] if file else []

    async def _follow(self, file: Reloaded[Catalog]) -> None:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            before = file.value
            await asyncio.to_thread(file.refresh)
            if file.value is not before:
                self.pools.apply(file.value)

    async def _open_picker_port(self, stack: contextlib.AsyncExitStack, port: int) -> None:
        try:
            from kvroute_router.picker.server import Picker, PickerServer
        except ImportError as error:
            raise UserError("--picker-port needs `pip install kvroute[gateway]`") from error
        proxy, keys = self.config.proxy, self._public.credentials.keys
        server = PickerServer(
            Picker(
                self._director,
                self._public.budget,
                lambda: keys.value if keys else None,
                proxy.engine_keys,
            ),
            proxy.max_connections,
            lambda: not self._pages.is_stopping and self.pools.waiting_for() is None,
        )
        self.picker_port = await server.start(self.config.host, port, self.config.picker_tls)
        # Both ports drain in the same time.
        stack.push_async_callback(
            lambda: asyncio.gather(server.close(proxy.drain_seconds), self._public.close())
        )

    async def _open_admin_port(self, stack: contextlib.AsyncExitStack) -> None:
        app = web.Application(
            middlewares=[errors_as_json], client_max_size=self.config.proxy.max_body_bytes
        )
        app.add_routes([*self._pages.routes(), *self._decisions.routes()])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        host = self.config.admin_host or self.config.host
        port = await listen(runner, host, self.config.admin_port)
        self.admin_url = f"http://{host_port(host, port)}"
        stack.push_async_callback(runner.cleanup)
