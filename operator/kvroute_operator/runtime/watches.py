"""Keeps the store current: kopf's watches for speed, and a regular listing for certainty.

A watch that reconnects can miss a deletion, and one can die while its process lives. The listing
repairs the first and exposes the second.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import kopf

from kvroute_common.errors import UserError
from kvroute_operator.kinds import OPTIONAL, OWNERS, WATCHED, Kind
from kvroute_operator.manifests.model import MODEL_LABEL
from kvroute_operator.runtime.api import PAGE_SIZE, Api, ApiError
from kvroute_operator.runtime.store import Key, Store, key_of, trimmed, version_of
from kvroute_operator.spec import Object

log = logging.getLogger(__name__)

# The server ends each watch after the first; one still open at the second has gone silent.
WATCH_SECONDS = 20
SILENT_WATCH_SECONDS = 25
# How long a watch may lag behind the listing, or listings may fail, before liveness does.
DEAD_SECONDS = 45


class Watches:
    def __init__(
        self, api: Api, store: Store, namespace: str | None, changed: Callable[[Key], None]
    ) -> None:
        self._api, self._store, self._namespace, self._changed = api, store, namespace, changed
        self._delivered: Counter[Kind] = Counter()
        # The newest version that a listing had and the watch has not delivered, and since when.
        self._owed: dict[Kind, tuple[int, float]] = {}
        self._failing_since: float | None = None
        self._watched: set[Kind] = set()
        self._ended: asyncio.Queue[str] = asyncio.Queue()

    def trouble(self) -> str | None:
        """Why the operator should be restarted."""
        overdue = time.monotonic() - DEAD_SECONDS
        if self._failing_since is not None and self._failing_since < overdue:
            return "the API server cannot be listed"
        for kind, (version, since) in self._owed.items():
            if self._delivered[kind] < version and since < overdue:
                return f"the watch on {kind.plural} delivers nothing"
        return None

    async def _list(self, kind: Kind) -> tuple[list[Object], int]:
        """An optional kind whose CRD is not installed has no objects."""
        query = {} if kind in OWNERS else {"labelSelector": MODEL_LABEL}
        unserved = self._store.unserved_kinds - {kind.name}
        try:
            listed = await self._api.list_all(
                kind, self._namespace, partial(trimmed, kind), **query
            )
        except ApiError as error:
            if error.status != 404 or kind not in OPTIONAL:
                raise
            listed, unserved = ([], self._delivered[kind]), unserved | {kind.name}
        if unserved != self._store.unserved_kinds:
            log.info("the %s CRD is %s", kind.name, "absent" if kind.name in unserved else "there")
            self._store.unserved_kinds = unserved
            for key in self._store.owners():
                self._changed(key)
        return listed

    async def list_all(self) -> None:
        for kind in WATCHED:
            items, version = await self._list(kind)
            for key in self._store.replace(kind, items, version):
                self._changed(key)
            newest = max(map(version_of, items), default=0)
            owed, since = self._owed.get(kind, (0, 0.0))
            if self._delivered[kind] >= owed:
                self._owed[kind] = newest, time.monotonic()
            else:
                # What was owed may have been deleted since, and then will never be delivered.
                self._owed[kind] = min(owed, newest), since

    async def keep_listing(self, every_seconds: float) -> None:
        while True:
            await asyncio.sleep(every_seconds)
            try:
                await self.list_all()
                self._watch_the_rest()
                self._failing_since = None
            except ApiError as error:
                log.warning("cannot list: %s", error)
                self._failing_since = self._failing_since or time.monotonic()

    def _on_event(self, kind: Kind, live: Object, deleted: bool) -> None:
        key, version = key_of(kind, live), version_of(live)
        self._delivered[kind] = max(self._delivered[kind], version)
        if deleted:
            news = self._store.remove(kind, key, live["metadata"]["name"], version)
        else:
            news = self._store.put(kind, live)
        if news:
            self._changed(key)

    async def watch(self) -> None:
        self._watch_the_rest()
        raise UserError(f"the watches ended: {await self._ended.get()}")

    def _watch_the_rest(self) -> None:
        """kopf gets a loop of its own: it takes over the signals and tasks of the one it is in.

        It looks for CRDs only as it starts, so one that is installed later gets another kopf.
        """
        served = {kind for kind in WATCHED if kind.name not in self._store.unserved_kinds}
        kinds, loop = list(served - self._watched), asyncio.get_running_loop()
        if not kinds:
            return
        self._watched |= served

        def hand_over(function: Callable[..., None], *arguments: object) -> None:
            with suppress(RuntimeError):  # The loop has closed: the process is exiting.
                loop.call_soon_threadsafe(function, *arguments)

        async def supervise() -> None:
            try:
                tasks = await _start_kopf(
                    kinds, self._namespace, partial(hand_over, self._on_event)
                )
                # Not kopf.run, whose own shutdown can hang after a 401 with every watch dead.
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
                cause = "kopf stopped"
            except (Exception, asyncio.CancelledError) as error:
                cause = repr(error)
            hand_over(self._ended.put_nowait, cause)

        threading.Thread(target=asyncio.run, args=[supervise()], name="kopf", daemon=True).start()


async def _start_kopf(
    kinds: Sequence[Kind], namespace: str | None, deliver: Callable[[Kind, Object, bool], None]
) -> Collection[asyncio.Task[Any]]:
    """Only event handlers: kopf's others write annotations or add a finalizer."""

    async def on_event(*, event: Any, param: Any = None, **_: Any) -> None:
        deliver(param, event["object"], event["type"] == "DELETED")

    # It reports every handled event at INFO, and warns that signals are left to us.
    logging.getLogger("kopf").setLevel(logging.WARNING)
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = SILENT_WATCH_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    settings.networking.request_timeout = SILENT_WATCH_SECONDS
    settings.networking.error_backoffs = (1, 1, 2, 3, 5, 8)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in kinds:
        resource = kind.api_version, kind.plural
        kopf.on.event(*resource, id=kind.plural, param=kind, registry=registry)(on_event)
        if kind not in OWNERS:
            settings.watching.label_selectors[resource] = MODEL_LABEL
    return await kopf.spawn_tasks(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=namespace is None,
        namespaces=[namespace] if namespace else [],
    )
