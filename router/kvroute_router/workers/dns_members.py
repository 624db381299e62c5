"""The addresses that DNS lists: where to look for workers, and the only ones allowed."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from kvroute_common.hosts import host_port, one_family
from kvroute_common.wire import Engine, Heartbeat, Role

# DNS goes on listing a drained pod until it is gone, and its engine answers until signalled.
DEPARTED_SECONDS = 60.0


class DnsMembers:
    def __init__(self, engine: Engine, sidecar_port: int = 0) -> None:
        self.engine = engine
        self._sidecar_port = sidecar_port
        self._hosts: dict[bool, frozenset[str]] = {False: frozenset(), True: frozenset()}
        self._ports = {False: 0, True: 0}
        self._departed_until: dict[str, float] = {}

    def update(self, hosts: Iterable[str], port: int, is_prefill: bool = False) -> None:
        self._hosts[is_prefill] = frozenset(hosts)
        self._ports[is_prefill] = port

    def allows(self, url: str) -> bool:
        try:
            host = urlsplit(url).hostname
        except ValueError:
            return False
        return host in self._hosts[False] or host in self._hosts[True]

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
