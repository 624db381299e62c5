"""How one pool is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.subjects import check_name
from kvroute_common.wire import Engine
from kvroute_router.models.discovery import DnsName
from kvroute_router.routing.settings import RoutingSettings


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    pool: str = "default"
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
    routing: RoutingSettings = field(default_factory=RoutingSettings)

    def __post_init__(self) -> None:
        check_name("--pool", self.pool)
