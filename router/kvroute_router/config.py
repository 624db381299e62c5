"""How one router is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from kvroute_router.models.settings import PoolSettings
from kvroute_router.proxy.settings import ProxySettings


@dataclass(frozen=True, kw_only=True)
class RouterConfig(PoolSettings):
    # With this, the fields of PoolSettings are only defaults for the file's pools.
    models_file: Path | None = None
    host: str = "127.0.0.1"
    # 0 lets the kernel pick.
    port: int = 8000
    admin_port: int = 9000
    admin_host: str | None = None
    picker_port: int | None = None
    picker_tls: bool = True
    reservation_seconds: float = 120.0
    shutdown_delay_seconds: float = 0.0
    record_trace: Path | None = None
    proxy: ProxySettings = field(default_factory=ProxySettings)
