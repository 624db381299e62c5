"""What can be set on the public port."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.base.limits import MIB


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    api_keys_file: Path | None = None
    engine_api_key: str | None = field(default=None, repr=False)
    engine_api_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    engine_ca: Path | None = None
    cors_origins: str | None = None
    access_log: bool = False
    otlp_endpoint: str | None = None

    max_retries: int = 2
    continue_streams: bool = False
    # Load balancers cut a silent connection after 30 to 60 s. Only tests change it.
    keep_alive_seconds: float = 15.0
    drain_seconds: float = 300.0

    # Long enough for one lost SYN, which is sent again after a second.
    connect_timeout_seconds: float = 3.0
    # These three are a last resort: health checks end a request on a frozen worker far sooner.
    first_token_timeout_seconds: float = 900.0
    idle_timeout_seconds: float = 600.0
    reply_timeout_seconds: float = 3600.0
    upload_timeout_seconds: float = 60.0

    # A million tokens of text are about 5 MiB, and a photograph in base64 up to 10 MiB.
    max_body_bytes: int = 64 * MIB
    max_buffered_bytes: int = 256 * MIB
    max_connections: int = 20_000

    @cached_property
    def engine_keys(self) -> EngineKeys:
        """One for all who call engines, since it learns which key each takes. Raises UserError."""
        return EngineKeys(self.engine_api_key, self.engine_api_key_file)
