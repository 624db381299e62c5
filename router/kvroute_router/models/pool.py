"""One routing core's async shell: the bus, DNS, probes, the tokenizer and readiness."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine, Iterator

from kvroute_common.bus import Bus
from kvroute_common.engine_keys import EngineKeys
from kvroute_router.base.metrics import Metrics
from kvroute_router.engines import Dialect, dialect_for, dialect_of
from kvroute_router.models.adapters import follow_adapters
from kvroute_router.models.alarm import Alarm
from kvroute_router.models.bus_link import BusLink
from kvroute_router.models.discovery import follow_dns
from kvroute_router.models.monitor import Monitor
from kvroute_router.models.probing import probe_workers
from kvroute_router.models.readiness import Readiness
from kvroute_router.models.settings import PoolSettings
from kvroute_router.prompts.matcher import Matcher
from kvroute_router.prompts.service import PromptService
from kvroute_router.routing.core import TICK_SECONDS, RoutingCore
from kvroute_router.routing.policies import Policy
from kvroute_router.routing.routed import RoutedRequest
from kvroute_router.workers.dns_members import DnsMembers
from kvroute_router.workers.model_filter import ModelFilter
from kvroute_router.workers.worker import Worker

# A tick that is later than this shows that the router is short of CPU.
USUAL_LATENESS_SECONDS = 0.2


class ModelPool:
    def __init__(
        self,
        settings: PoolSettings,
        policy: Policy,
        bus: Bus,
        router_id: str,
        engine_keys: EngineKeys | None = None,
        metrics: Metrics | None = None,
        quiet_tick_seconds: float = TICK_SECONDS,
    ) -> None:
        """While no request waits, the core is ticked only every `quiet_tick_seconds`."""
        self.settings = settings
        is_listed = settings.discover_dns or settings.discover_prefill_dns
        self.core = core = RoutingCore(
            policy,
            settings.routing,
            router_id=router_id,
            metrics=metrics,
            models=settings.models,
            adapters=settings.adapters,
            members=DnsMembers(settings.engine, settings.sidecar_port) if is_listed else None,
            model_filter=ModelFilter(settings.models) if settings.mixed_pool else None,
        )
        required = None if settings.tokenizer_optional else settings.tokenizer
        self.prompts = PromptService(
            required, settings.chat_template, self._engine_urls, engine_keys
        )
        self.matcher = Matcher(self.prompts)
        self.readiness = Readiness(core.fleet, settings.min_workers)
        self.monitor = Monitor(core, self.readiness, self.matcher, bus)
        self.link = BusLink(bus, settings.mixed_pool or settings.pool, core, settings.share_load)
        self._engine_keys = EngineKeys.of(engine_keys)
        self._alarm = Alarm()
        self._quiet_tick_seconds = quiet_tick_seconds

    @property
    def base_model(self) -> str | None:
        """What a request that names no model gets."""
        names = self.core.fleet.model_names
        return next((name for name, is_adapter in names.items() if not is_adapter), None)

    def dialect(self, worker: Worker | None) -> Dialect:
        """Prompts are rendered before a worker is chosen, for the fleet's spokesman."""
        return dialect_for(worker.info) if worker else dialect_of(self.settings.engine)

    def on_submitted(self, routed: RoutedRequest) -> None:
        if routed.entry is not None and len(self.core.queue) == 1:
            self._alarm.ring()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A background task that fails ends the block with its error."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.prompts.close)
            await self.prompts.start()
            # An optional one is tried as a model that workers report is.
            self.prompts.use_model(self.settings.tokenizer or "")
            stack.push_async_callback(self.link.close)
            await self.link.start()
            stack.callback(lambda: self.core.waiting.close(time.monotonic()))
            self.readiness.on_bus_started(time.monotonic())
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work) for work in self._background_work()]
                try:
                    yield
                finally:
                    for task in tasks:
                        task.cancel()

    def _background_work(self) -> Iterator[Coroutine[None, None, None]]:
        settings, fleet = self.settings, self.core.fleet
        yield self._tick()
        yield self.link.share_load()
        yield self.monitor.run()
        yield probe_workers(self.core, self._engine_keys)
        if settings.adapters_file:
            yield follow_adapters(fleet, settings.adapters_file, settings.adapters)
        names = ((settings.discover_dns, False), (settings.discover_prefill_dns, True))
        for name, is_prefill in names:
            if name is not None and fleet.listing is not None:
                yield follow_dns(fleet, fleet.listing, name, is_prefill)

    async def _tick(self) -> None:
        due_at = time.monotonic()
        while True:
            if await self.link.call_roll_if_connected():
                self.readiness.on_roll_call(time.monotonic())
            now = time.monotonic()
            if (lag_seconds := now - due_at - USUAL_LATENESS_SECONDS) > 0:
                self.core.fleet.on_lag(lag_seconds, now)
            self.core.tick(now)
            self.link.fetch_snapshots(now)
            self.prompts.use_model(self.core.fleet.model_source)
            self.readiness.update(self.prompts.loading, now)
            while self.core.fleet.sweep() and time.monotonic() < now + TICK_SECONDS:
                await asyncio.sleep(0)
            due_at = now + (seconds := self._tick_seconds())
            await self._alarm.sleep(seconds)

    def _tick_seconds(self) -> float:
        core = self.core
        if core.fleet.sweep():
            return 0.0
        if core.queue or core.fleet.snapshots.has_work or not self.readiness.is_ready:
            return TICK_SECONDS
        return self._quiet_tick_seconds

    def _engine_urls(self) -> list[str]:
        workers = self.core.fleet.workers.values()
        return [worker.url for worker in workers if worker.state == "ready"]
