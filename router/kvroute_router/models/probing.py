"""The router's own health checks, for workers whose sidecar is silent, and its trials."""

import asyncio
import time

import aiohttp
from yarl import URL

from kvroute_common.engine_keys import REFUSED_STATUSES, EngineKeys
from kvroute_common.wire import WorkerState
from kvroute_router.base.faults import is_own_limit
from kvroute_router.models.patience import patience
from kvroute_router.models.trials import run_trial
from kvroute_router.routing.blame.trials import Trial
from kvroute_router.routing.core import HOUSEKEEPING_SECONDS, RoutingCore
from kvroute_router.workers.fleet import Fleet
from kvroute_router.workers.worker import Worker

INTERVAL_SECONDS = 1.0
SCAN_SECONDS = 0.1
# SGLang's health check generates a token, and takes a second at best.
ENGINE_TIMEOUT_SECONDS = 4.0
SIDECAR_TIMEOUT_SECONDS = 1.0
MAX_SIDECAR_REPLY_BYTES = 1024
_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError)


async def probe_workers(core: RoutingCore, keys: EngineKeys) -> None:
    """Runs until cancelled. Each worker has its own task, so a frozen one delays no other."""
    fleet = core.fleet
    probing: set[Worker] = set()
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http, asyncio.TaskGroup() as tasks:

        async def probe(worker: Worker) -> None:
            if state := await _state(http, fleet, worker, keys):
                fleet.on_probe(worker, state, time.monotonic())
            await asyncio.sleep(INTERVAL_SECONDS)
            probing.remove(worker)

        async def hold(trial: Trial) -> None:
            faults = await run_trial(http, fleet, keys, trial)
            core.trials.on_result(trial, *faults, time.monotonic())

        while True:
            for trial in core.trials.due(time.monotonic()):
                tasks.create_task(hold(trial))
            for worker in fleet.needing_probes():
                if worker not in probing:
                    probing.add(worker)
                    tasks.create_task(probe(worker))
            # Silence and hangs are noticed only in housekeeping. One trial may call for the next.
            await asyncio.sleep(SCAN_SECONDS if core.trials.are_wanted else HOUSEKEEPING_SECONDS)


async def _state(
    http: aiohttp.ClientSession, fleet: Fleet, worker: Worker, keys: EngineKeys
) -> WorkerState | None:
    """None if the router itself could not ask."""
    try:
        async with (
            patience(fleet, ENGINE_TIMEOUT_SECONDS),
            await keys.request(
                http, "GET", f"{worker.url.rstrip('/')}/health", allow_redirects=False
            ) as reply,
        ):
            # An engine that wants a key we do not have is still alive. Whatever else answers
            # here may be a stranger that has the worker's old address.
            if reply.status not in (200, *REFUSED_STATUSES):
                return "unhealthy"
    except _FAILURES as error:
        return None if is_own_limit(error) else "unhealthy"
    return "draining" if worker.is_silent and await _is_draining(http, fleet, worker) else "ready"


async def _is_draining(http: aiohttp.ClientSession, fleet: Fleet, worker: Worker) -> bool:
    """An engine looks healthy until it is signalled; only its sidecar knows what is coming."""
    if not worker.info.sidecar_port:
        return False
    try:
        url = URL(worker.url).origin().with_scheme("http").with_port(worker.info.sidecar_port)
        async with (
            patience(fleet, SIDECAR_TIMEOUT_SECONDS),
            http.get(url / "readyz", allow_redirects=False) as reply,
        ):
            return b'"draining"' in await reply.content.read(MAX_SIDECAR_REPLY_BYTES)
    except _FAILURES:
        return False
