"""How one router is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.subjects import check_name
from kvroute_common.wire import Engine
from kvroute_router.models.discovery import DnsName
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.routing.settings import RoutingSettings


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    pool: str = "default"
    host: str = "127.0.0.1"
    # 0 lets the kernel pick.
    port: int = 8000
    admin_port: int = 9000
    admin_host: str | None = None
    tokenizer: str | None = None
    chat_template: Path | None = None
    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    policy: str = "kv"
    min_workers: int = 1
    # The dialect of workers that are known only from DNS.
    engine: Engine = DEFAULT_ENGINE
    discover_dns: DnsName | None = None
    discover_prefill_dns: DnsName | None = None
    share_load: bool = True
    reservation_seconds: float = 120.0
    shutdown_delay_seconds: float = 0.0
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    proxy: ProxySettings = field(default_factory=ProxySettings)

    def __post_init__(self) -> None:
        check_name("--pool", self.pool)
