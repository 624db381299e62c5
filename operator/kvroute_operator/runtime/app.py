"""Wires the operator together, and runs it while it leads."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from kvroute_common.errors import UserError
from kvroute_common.serving import listen, until_one_ends
from kvroute_operator.kinds import MODEL
from kvroute_operator.manifests.model import Settings
from kvroute_operator.runtime.api import Api, ApiError, load_configuration
from kvroute_operator.runtime.lease import REQUEST_TIMEOUT_SECONDS, Lease
from kvroute_operator.runtime.poller import Poller
from kvroute_operator.runtime.queue import WorkQueue
from kvroute_operator.runtime.reconciler import Reconciler
from kvroute_operator.runtime.store import Key, Store
from kvroute_operator.runtime.watches import Watches

WORKERS = 8
API_TIMEOUT_SECONDS = 15
# A CRD is served a moment after it is applied.
CRD_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Options:
    settings: Settings
    namespace: str | None
    lease_namespace: str
    lease_name: str
    host: str
    port: int | None
    resync_seconds: float


class Operator:
    def __init__(self, options: Options) -> None:
        self._options = options
        configuration = load_configuration()
        # The lease has its own connection, so that a busy queue cannot delay its renewal.
        lease_api = Api(configuration, 2, REQUEST_TIMEOUT_SECONDS)
        self._lease = Lease(lease_api, options.lease_namespace, options.lease_name)
        self._api = Api(configuration, WORKERS + 2, API_TIMEOUT_SECONDS, self._lease.is_held)
        store, self._queue = Store(), WorkQueue()

        def mark_affected(key: Key) -> None:
            for each in store.affected(key):
                self._queue.mark(each)

        self._watches = Watches(self._api, store, options.namespace, mark_affected)
        self._poller = Poller(self._api, store, self._queue.mark)
        self._reconciler = Reconciler(self._api, store, self._poller, options.settings)

    async def _healthz(self, _: web.Request) -> web.Response:
        trouble = self._watches.trouble()
        return web.Response(status=503 if trouble else 200, text=f"{trouble or 'ok'}\n")

    async def _wait_for_crd(self) -> None:
        for _ in range(CRD_WAIT_SECONDS):
            if await self._api.unless(404, "GET", MODEL.path(self._options.namespace) + "?limit=1"):
                return
            await asyncio.sleep(1)
        raise UserError("the RoutedModel CRD is not installed: run `kubectl apply -f crds`")

    async def _reconcile(self) -> None:
        # Workers start with everything in the store, or they would take children for missing.
        await self._watches.list_all()
        await until_one_ends(
            self._watches.watch(),
            self._watches.keep_listing(self._options.resync_seconds),
            self._poller.keep_polling_routers(),
            self._poller.keep_polling_mounts(),
            *(self._queue.work(self._reconciler.reconcile) for _ in range(WORKERS)),
        )

    async def _lead(self) -> None:
        try:
            await self._wait_for_crd()
            await self._lease.acquire()
            await until_one_ends(self._lease.keep(), self._reconcile())
        except ApiError as error:
            raise UserError(f"cannot start: {error}") from error

    async def run(self, stop: asyncio.Event) -> None:
        application = web.Application()
        application.router.add_get("/healthz", self._healthz)
        runner = web.AppRunner(application, access_log=None)
        if self._options.port is not None:
            await listen(runner, self._options.host, self._options.port)
        try:
            await until_one_ends(stop.wait(), self._lead())
        finally:
            # Writes in flight end before another operator may start its own.
            await self._api.close()
            await self._lease.release()
            await runner.cleanup()
