"""What one sidecar is told. Anything else it learns from its engine."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from kvroute_common.engines import DEFAULT_ENGINE, ENGINES, SGLANG
from kvroute_common.errors import UserError
from kvroute_common.hosts import host_port
from kvroute_common.subjects import check_name
from kvroute_common.wire import Engine, Role

_TCP_ADDRESS = re.compile(r"tcp://(?P<host>[\w.*-]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True, kw_only=True)
class SidecarConfig:
    """Raises UserError, naming the flag, for a value that cannot work."""

    pool: str
    worker_id: str
    engine: Engine = DEFAULT_ENGINE
    engine_url: str
    engine_api_key: str | None = field(default=None, repr=False)
    engine_api_key_file: Path | None = None
    advertise_url: str | None = None
    # ZeroMQ addresses of rank 0. `events` connects and `events_bind` listens.
    events: str | None = None
    events_bind: str | None = None
    replay: str | None = None
    dp_size: int | None = None
    role: Role = "both"
    bootstrap_port: int = SGLANG.handoff_port
    batch_window_seconds: float = 0.02
    adapters_file: Path | None = None
    state_dir: Path | None = None
    drain_dir: Path | None = None
    drain_seconds: float = 300.0
    host: str = "127.0.0.1"
    # None serves no HTTP, and 0 lets the kernel pick.
    port: int | None = None
    # For a worker on several nodes, each rank's host in place of those of `events` and `replay`.
    rank_hosts: tuple[str, ...] = ()
    # For an engine that was found, not named: it may well publish nothing at `events`.
    is_remote: bool = False

    def __post_init__(self) -> None:
        check_name("--pool", self.pool)
        check_name("--worker-id", self.worker_id)
        _check_url("--engine-url", self.engine_url)
        _check_url("--advertise-url", self.url)
        if self.engine_api_key and not re.fullmatch(r"[ -~]+", self.engine_api_key.strip()):
            raise UserError("--engine-api-key must be one line of ASCII")
        if self.events and self.events_bind:
            raise UserError("give --events or --events-bind, not both")
        if self.replay and not self.events_address:
            raise UserError("--replay needs --events or --events-bind")
        _check_address("--events", self.events, may_be_wildcard=False)
        _check_address("--events-bind", self.events_bind, may_be_wildcard=True)
        _check_address("--replay", self.replay, may_be_wildcard=False)
        if odd := [host for host in self.rank_hosts if not re.fullmatch(r"[\w.:-]+", host)]:
            raise UserError(f"--rank-hosts must be names or addresses, not {odd[0]!r}")
        if self.rank_hosts and self.dp_size not in (None, len(self.rank_hosts)):
            raise UserError(f"--rank-hosts must name a host for each of the {self.dp_size} ranks")
        if problem := self.port_clash(self.dp_size or 1):
            raise UserError(problem)

    @property
    def url(self) -> str:
        """Where routers send requests."""
        return (self.advertise_url or self.engine_url).rstrip("/")

    @property
    def events_address(self) -> str | None:
        return self.events or self.events_bind

    @property
    def polls_events(self) -> bool:
        return not (ENGINES[self.engine].publishes_events or self.events_address)

    def events_of(self, rank: int) -> str:
        """Empty if there is no such address, as for `replay_of`."""
        if self.events_bind:
            return rank_address(self.events_bind, rank)
        return self._address_of(self.events, rank)

    def replay_of(self, rank: int) -> str:
        return self._address_of(self.replay, rank)

    def _address_of(self, base: str | None, rank: int) -> str:
        host = self.rank_hosts[rank] if rank < len(self.rank_hosts) else ""
        return rank_address(base, rank, host) if base else ""

    def port_clash(self, ranks: int) -> str:
        """Why that many ranks do not fit the addresses, or nothing if they do."""
        events, replay = (
            {rank_address(base, rank) for rank in range(ranks)} if base else set[str]()
            for base in (self.events_address, self.replay)
        )
        if events & replay:
            return f"rank r uses port + r, so the events and replay ports must be {ranks} apart"
        return ""


def rank_address(base: str, rank: int, host: str = "") -> str:
    if tcp := _TCP_ADDRESS.fullmatch(base):
        return "tcp://" + host_port(host or tcp["host"].strip("[]"), int(tcp["port"]) + rank)
    return f"{base}_dp{rank}" if rank else base


def _check_url(flag: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        plain = parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        if re.fullmatch(r"https?://[!-~]{1,2000}", url) and parts.hostname and plain:
            return
    except ValueError:
        pass
    raise UserError(f"{flag} must look like http://HOST:PORT, with no user name or query")


def _check_address(flag: str, address: str | None, may_be_wildcard: bool) -> None:
    if not address or re.fullmatch(r"(ipc|inproc)://.{1,100}", address):
        return
    tcp = _TCP_ADDRESS.fullmatch(address)
    if tcp is None or not 0 < int(tcp["port"]) < 2**16:
        raise UserError(f"{flag} must look like tcp://HOST:PORT or ipc://PATH, not {address!r}")
    if "*" in tcp["host"] and not may_be_wildcard:
        raise UserError(f"{flag} connects, so it needs a host such as 127.0.0.1 in place of *")
