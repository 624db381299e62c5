"""Connects the core to the engine, the bus and the clock."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

from kvroute_common import wire
from kvroute_common.bus import Bus, BusError
from kvroute_common.serving import listen, until_one_ends
from kvroute_common.subjects import Subjects
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.files import Checkpointer, prepare_folder, watch_drain_files
from kvroute_sidecar.poller import Poller
from kvroute_sidecar.server import make_runner
from kvroute_sidecar.sockets import RankSockets

log = logging.getLogger(__name__)

# The event loop's timers count whole milliseconds.
TIMER_SLACK_SECONDS = 0.001
# Heartbeats and replays also wait while the sidecar rests after a delta.
MAX_REST_SECONDS = 0.05


async def run_sidecar(config: SidecarConfig, bus: Bus, stop: asyncio.Event) -> None:
    """Runs until `stop` is set. It starts `bus`, and closes it at the end."""
    await Sidecar(config, bus).run(stop)


class Sidecar:
    def __init__(self, config: SidecarConfig, bus: Bus) -> None:
        self.core = SidecarCore(config, epoch=1 + secrets.randbits(52), now=time.monotonic())
        self._config, self._bus = config, bus
        self._subjects = Subjects(config.pool)
        self._subject = self._subjects.worker(config.worker_id)
        self._sockets: list[RankSockets] = []
        self._woken = asyncio.Event()
        self._publishing = False

    def withdraw(self, is_withdrawn: bool) -> None:
        self.core.is_withdrawn = is_withdrawn
        self._woken.set()

    async def run(self, stop: asyncio.Event, has_gone: Callable[[], bool] = lambda: False) -> None:
        """`has_gone` is asked at the end: whether the engine has left, and not only we."""
        config, core, bus = self._config, self.core, self._bus
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(bus.close)
            cleanup.callback(self._close_sockets)
            poller = Poller(config, core, self._woken.set)
            cleanup.push_async_callback(poller.client.close)
            if config.drain_dir:
                prepare_folder("--drain-dir", config.drain_dir)
            checkpointer = Checkpointer(core, config.state_dir) if config.state_dir else None
            if checkpointer:
                checkpointer.load()
            self._open_sockets()
            if config.port is not None:
                runner = make_runner(core, bus)
                core.sidecar_port = await listen(runner, config.host, config.port)
                cleanup.push_async_callback(runner.cleanup)
            await bus.subscribe(self._subjects.roll_call, self._on_roll_call)
            await bus.serve(self._subjects.snapshot(config.worker_id), self._on_snapshot_request)
            await bus.start()
            log.info("publishing %s as %s in pool %s", config.url, config.worker_id, config.pool)

            jobs = [self._pump(poller), poller.watch_health(), poller.watch_load()]
            if config.drain_dir:
                jobs.insert(0, watch_drain_files(core, config.drain_dir, self._woken.set))
            if config.polls_events:
                jobs.append(poller.watch_events())
            if config.adapters_file:
                jobs.append(poller.watch_adapters(config.adapters_file))
            if checkpointer:
                jobs.append(checkpointer.keep_saving())
            await until_one_ends(*jobs, stop.wait())
            if core.has_left or has_gone():
                await self._publish(wire.Goodbye(config.worker_id))
            if checkpointer:
                await checkpointer.save()

    async def _pump(self, poller: Poller) -> None:
        core, loop = self.core, asyncio.get_running_loop()
        while True:
            self._woken.clear()
            self._open_sockets()
            now = time.monotonic()
            backlog = sum(sockets.read_into(core, now) for sockets in self._sockets)
            core.max_payload = self._bus.max_payload
            if core.drain and not self._bus.connected:
                core.drain.on_bus_down()
            messages, replays = core.poll(now)
            for rank, request in replays.items():
                self._sockets[rank].ask(request)
            for message in messages:
                await self._publish(message)
            if backlog:
                await asyncio.sleep(0)
            elif any(isinstance(message, wire.Delta) for message in messages):
                poller.on_activity()
                # Nothing more would be sent within the window, and each wake-up has its price.
                rest_seconds = min(self._config.batch_window_seconds, MAX_REST_SECONDS)
                await asyncio.sleep(rest_seconds + TIMER_SLACK_SECONDS)
            else:
                wait_seconds = core.due_at - time.monotonic() + TIMER_SLACK_SECONDS
                timer = loop.call_later(wait_seconds, self._woken.set)
                await self._woken.wait()
                timer.cancel()

    async def _publish(self, message: wire.WorkerMessage) -> None:
        """A message that fails is not kept: routers see the gap and fetch a snapshot."""
        try:
            await self._bus.publish(self._subject, wire.encode(message))
        except BusError as error:
            self.core.counts["publish_failures"] += 1
            if self._publishing:
                log.warning("cannot publish (%s); routers will catch up when it mends", error)
            self._publishing = False
            # A heartbeat then follows the connection closely.
            self.core.on_roll_call(time.monotonic() + wire.HEARTBEAT_SECONDS / 4)
        else:
            self.core.counts["published_messages"] += 1
            self._publishing = True

    def _on_roll_call(self, payload: bytes) -> None:
        self.core.on_roll_call(time.monotonic())
        self._woken.set()

    def _on_snapshot_request(self, payload: bytes) -> bytes:
        self._woken.set()
        return self.core.answer_snapshot(payload, time.monotonic())

    def _open_sockets(self) -> None:
        """Follows the number of ranks, which the engine reveals and a restart may change."""
        wanted = len(self.core.ranks) if self._config.events_address else 0
        while len(self._sockets) > wanted:
            self._sockets.pop().close()
        for rank in range(len(self._sockets), wanted):
            self._sockets.append(RankSockets(self._config, rank, self._woken.set))

    def _close_sockets(self) -> None:
        for sockets in self._sockets:
            sockets.close()
