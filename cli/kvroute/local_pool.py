"""A router and its sidecars in one process, joined by the in-process bus."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from kvroute_common.bus.memory import MemoryBus
from kvroute_router.app import Router
from kvroute_router.config import RouterConfig
from kvroute_sidecar.app import run_sidecar
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.watcher import Watcher, WatcherConfig


@contextlib.asynccontextmanager
async def local_pool(
    config: RouterConfig, sidecars: Sequence[SidecarConfig], found: WatcherConfig | None = None
) -> AsyncIterator[Router]:
    """The router drains before the sidecars stop."""
    bus, stop = MemoryBus(), asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for sidecar in sidecars:
            group.create_task(run_sidecar(sidecar, bus.connect(), stop))
        if found:
            group.create_task(Watcher(found, bus.connect).run(stop))
        try:
            async with Router(config, bus.connect()).running() as router:
                yield router
        finally:
            stop.set()
