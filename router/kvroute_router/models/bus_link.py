"""Connects the fleet and the other replicas to the bus."""

import asyncio
import contextlib
import time

from kvroute_common.bus import Bus, BusError, MessageHandler
from kvroute_common.subjects import Subjects
from kvroute_router.models.alarm import Alarm
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.state.replicas import FULL_SHARE_SECONDS, MIN_GAP_SECONDS
from kvroute_router.workers import snapshots


class BusLink:
    def __init__(self, bus: Bus, pool: str, core: RoutingCore, shares_load: bool) -> None:
        self._bus = bus
        self._subjects = Subjects(pool)
        self._core = core
        self._fleet = core.fleet
        self._shares_load = shares_load
        self._news = Alarm()
        self._handlers: dict[str, MessageHandler] = {
            self._subjects.all_workers: self._on_worker_message
        }
        if shares_load:
            self._handlers[self._subjects.routers] = self._on_replica_message
        self._was_connected = False
        self._fetches: set[asyncio.Task[None]] = set()
        # Pages are applied one to a turn of the loop, however many arrive together.
        self._page_turn = asyncio.Lock()

    async def start(self) -> None:
        for subject, handler in self._handlers.items():
            await self._bus.subscribe(subject, handler)

    async def call_roll_if_connected(self) -> bool:
        """Once for each connection, asks the sidecars for early heartbeats."""
        is_new = self._bus.connected and not self._was_connected
        self._was_connected = self._bus.connected
        if is_new:
            await self._publish(self._subjects.roll_call, b"")
        return is_new

    async def share_load(self) -> None:
        core, in_flight = self._core, self._core.in_flight
        while self._shares_load:
            if payload := core.replicas.share(time.monotonic()):
                await self._publish(self._subjects.routers, payload)
            is_busy = in_flight.open_leases or in_flight.has_news
            gap_seconds = MIN_GAP_SECONDS if is_busy else FULL_SHARE_SECONDS / 4
            await self._news.sleep(gap_seconds if core.replicas else FULL_SHARE_SECONDS)

    def on_choice(self) -> None:
        """Shares at once: until other replicas hear of a choice, they may make the same one."""
        if self._core.replicas:
            self._news.ring()

    def fetch_snapshots(self, now: float) -> None:
        if self._fleet.snapshots.has_work:
            for fetch in self._fleet.snapshots.due(now):
                task = asyncio.create_task(self._fetch(fetch))
                self._fetches.add(task)
                task.add_done_callback(self._fetches.discard)

    async def close(self) -> None:
        for task in self._fetches:
            task.cancel()
        await asyncio.gather(*self._fetches, return_exceptions=True)
        for subject, handler in self._handlers.items():
            await self._bus.unsubscribe(subject, handler)

    def _on_replica_message(self, payload: bytes) -> None:
        known = len(self._core.replicas)
        self._core.on_replica_message(payload, time.monotonic())
        if len(self._core.replicas) > known:
            self._news.ring()

    def _on_worker_message(self, payload: bytes) -> None:
        self._fleet.on_message(payload, time.monotonic())

    async def _fetch(self, fetch: snapshots.Fetch) -> None:
        subject, reply = self._subjects.snapshot(fetch.worker_id), None
        with contextlib.suppress(BusError):
            reply = await self._bus.request(subject, fetch.payload, snapshots.TIMEOUT_SECONDS)
        async with self._page_turn:
            self._fleet.snapshots.on_reply(fetch, reply, time.monotonic())
            await asyncio.sleep(0)
        self.fetch_snapshots(time.monotonic())

    async def _publish(self, subject: str, payload: bytes) -> None:
        # The bus logs its own outages, and the next message makes up for this one.
        with contextlib.suppress(BusError):
            await self._bus.publish(subject, payload)
