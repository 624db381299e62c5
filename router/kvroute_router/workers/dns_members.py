"""The addresses that DNS lists: where to look for workers, and the only ones allowed."""

import logging
from collections.abc import Iterable
from urllib.parse import urlsplit

from kvroute_common.hosts import host_port, one_family
from kvroute_common.wire import Engine, Heartbeat, Role

log = logging.getLogger(__name__)

# DNS goes on listing a drained pod until it is gone, and its engine answers until signalled.
DEPARTED_SECONDS = 60.0
# A ready worker that has been refused for this long is reported, until it has been quiet as long.
REFUSED_SECONDS = 10.0
MAX_REFUSED = 100


class DnsMembers:
    def __init__(self, engine: Engine, sidecar_port: int = 0) -> None:
        self.engine = engine
        self._sidecar_port = sidecar_port
        self._hosts: dict[bool, frozenset[str]] = {False: frozenset(), True: frozenset()}
        self._ports = {False: 0, True: 0}
        self._departed_until: dict[str, float] = {}
        # By worker: its address, and when it was first and last refused.
        self._refused: dict[str, tuple[str, float, float]] = {}

    def update(self, hosts: Iterable[str], port: int, is_prefill: bool = False) -> None:
        self._hosts[is_prefill] = frozenset(hosts)
        self._ports[is_prefill] = port

    def allows(self, url: str) -> bool:
        try:
            host = urlsplit(url).hostname
        except ValueError:
            return False
        return host in self._hosts[False] or host in self._hosts[True]

    def on_refusal(self, heartbeat: Heartbeat, now: float) -> None:
        """A worker that is loading may well be newer than a cached answer."""
        if heartbeat.state != "ready":
            return
        if heartbeat.worker not in self._refused:
            self._forget_refusals(now)
            if len(self._refused) >= MAX_REFUSED:
                return
            log.warning("DNS does not list %r, so it gets no requests", heartbeat.worker)
        _, first, _ = self._refused.get(heartbeat.worker, ("", now, now))
        self._refused[heartbeat.worker] = heartbeat.url, first, now

    def _forget_refusals(self, now: float) -> None:
        self._refused = {
            worker: (url, first, last)
            for worker, (url, first, last) in self._refused.items()
            if now - last < REFUSED_SECONDS and not self.allows(url)
        }

    def unlisted(self, now: float) -> list[str]:
        """The ready workers that go on being refused."""
        self._forget_refusals(now)
        refused = self._refused.items()
        return [worker for worker, (_, first, last) in refused if last - first >= REFUSED_SECONDS]

    def on_departure(self, url: str, now: float) -> None:
        self._departed_until[url] = now + DEPARTED_SECONDS

    def stand_ins(self, now: float) -> list[Heartbeat]:
        """What can be assumed of each listed worker until its sidecar is heard."""
        self._departed_until = {url: end for url, end in self._departed_until.items() if end > now}
        main_role: Role = "decode" if self._hosts[True] else "both"
        stand_ins = []
        for is_prefill, hosts in self._hosts.items():
            for host in one_family(hosts):
                name = host_port(host, self._ports[is_prefill])
                role: Role = "prefill" if is_prefill else main_role
                url, port = f"http://{name}", self._sidecar_port
                stand_ins.append(
                    Heartbeat(name, url, self.engine, (), role=role, sidecar_port=port)
                )
        return [info for info in stand_ins if info.url not in self._departed_until]
