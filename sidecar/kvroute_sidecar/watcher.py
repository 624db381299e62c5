"""Runs a sidecar for each engine that DNS lists, from outside the engines' own hosts."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import zmq

from kvroute_common.bus import Bus
from kvroute_common.dns import DnsName, listings
from kvroute_common.engines import ENGINES, EVENTS_PORT, REPLAY_PORT
from kvroute_common.hosts import host_port
from kvroute_common.serving import until_one_ends
from kvroute_sidecar.app import Sidecar
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.files import prepare_folder, worker_folder
from kvroute_sidecar.roster import MAX_ENGINES, Roster

log = logging.getLogger(__name__)

# Four for each rank. ZeroMQ's own limit is 1,023.
MAX_SOCKETS = 2**15


@dataclass(frozen=True, kw_only=True)
class WatcherConfig:
    """`shared` holds what the engines' sidecars have in common. A port of 0 is not used."""

    shared: SidecarConfig
    discover_dns: DnsName
    ready_dns: DnsName | None = None
    events_port: int = EVENTS_PORT
    replay_port: int = REPLAY_PORT

    def sidecar(self, host: str) -> SidecarConfig:
        def address(port: int) -> str | None:
            is_used = port and self.events_port and ENGINES[shared.engine].publishes_events
            return f"tcp://{host_port(host, port)}" if is_used else None

        shared, name = self.shared, host_port(host, self.discover_dns.port)
        return replace(
            shared,
            worker_id=name,
            engine_url=f"http://{name}",
            events=address(self.events_port),
            replay=address(self.replay_port),
            state_dir=shared.state_dir and worker_folder(shared.state_dir, name),
            is_remote=True,
        )


class _Running(NamedTuple):
    sidecar: Sidecar
    stop: asyncio.Event


class Watcher:
    """`connect` gives a new bus each time, since a sidecar closes its own."""

    def __init__(self, config: WatcherConfig, connect: Callable[[], Bus]) -> None:
        self._config, self._connect = config, connect
        self._roster = Roster()
        self._running: dict[str, _Running] = {}
        self._ready = frozenset[str]()

    async def run(self, stop: asyncio.Event) -> None:
        config = self._config
        if config.shared.state_dir:
            prepare_folder("--state-dir", config.shared.state_dir)
        zmq.Context.instance().set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        async with asyncio.TaskGroup() as sidecars:
            ready = [self._watch_ready(config.ready_dns)] if config.ready_dns else []
            await until_one_ends(self._watch_listed(sidecars), *ready, stop.wait())
            for each in self._running.values():
                each.stop.set()

    async def _watch_ready(self, name: DnsName) -> None:
        async for hosts in listings(name):
            self._ready = hosts

    async def _watch_listed(self, sidecars: asyncio.TaskGroup) -> None:
        roster, running = self._roster, self._running
        async for listed in listings(self._config.discover_dns):
            up = {host for host, each in running.items() if each.sidecar.core.is_up}
            left_out = roster.left_out
            roster.update(listed, self._ready, up, time.monotonic())
            if roster.left_out and not left_out:
                log.warning("only %d of the listed engines are followed", MAX_ENGINES)
            for host, each in running.items():
                if member := roster.members.get(host):
                    each.sidecar.withdraw(member.is_withdrawn)
                else:
                    each.stop.set()
            for host in roster.members.keys() - running.keys():
                sidecar = Sidecar(self._config.sidecar(host), self._connect())
                running[host] = _Running(sidecar, asyncio.Event())
                sidecars.create_task(self._follow(host))

    async def _follow(self, host: str) -> None:
        sidecar, stop = self._running[host]
        await sidecar.run(stop, has_gone=lambda: host not in self._roster.members)
        if host not in self._roster.members and (folder := sidecar.core.config.state_dir):
            shutil.rmtree(folder, ignore_errors=True)
        del self._running[host]
