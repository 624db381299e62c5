"""How the pools are set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from kvroute_common.dns import DnsName
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.subjects import check_name
from kvroute_common.wire import Engine
from kvroute_router.routing.settings import RoutingSettings

# The route that takes every name that nothing else does.
ANY_NAME = "*"


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    pool: str = "default"
    tokenizer: str | None = None
    tokenizer_optional: bool = False
    chat_template: Path | None = None
    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    adapters_file: Path | None = None
    policy: str = "kv"
    min_workers: int = 1
    # The dialect of workers that are known only from DNS.
    engine: Engine = DEFAULT_ENGINE
    discover_dns: DnsName | None = None
    discover_prefill_dns: DnsName | None = None
    sidecar_port: int = 0
    share_load: bool = True
    # Where one pool name stands for the workers of several models, as in `serve`: that name.
    mixed_pool: str | None = None
    routing: RoutingSettings = field(default_factory=RoutingSettings)

    def __post_init__(self) -> None:
        check_name("--pool", self.pool)


class Share(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One backend of a route."""

    pool: str
    weight: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    # One of the pool's names, such as an adapter's. By default its base model.
    model: str | None = None


class Catalog(NamedTuple):
    pools: Mapping[str, PoolSettings] = {}
    routes: Mapping[str, tuple[Share, ...]] = {}
    # What is wrong with each entry that could not be read.
    bad_pools: Mapping[str, str] = {}
    bad_routes: Mapping[str, str] = {}
