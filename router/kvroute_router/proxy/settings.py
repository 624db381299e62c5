"""What can be set on the public port, and the limits that cannot."""

from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20

MAX_HEADERS = 100
MAX_HEADER_BYTES = 16 * 1024
MAX_JSON_DEPTH = 128
# Decoded, a value takes up to fifty times its bytes. Two million still hold a million token ids.
MAX_JSON_VALUES = 2_000_000
MAX_JSON_CONTAINERS = 200_000
MAX_MESSAGES = 20_000
MAX_BATCH_PROMPTS = 2048
MAX_NAME_CHARS = 256
# An event with the prompt's log probabilities can take megabytes.
MAX_EVENT_BYTES = 32 * MIB
# A reply up to this size is held until it is whole, so that it can be retried if it breaks.
MAX_HELD_REPLY_BYTES = MIB
# Longer than load balancers keep an idle connection (Google's: 600 s), so that they close first.
CLIENT_KEEP_ALIVE_SECONDS = 620.0


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    api_keys_file: Path | None = None
    engine_api_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    engine_ca: Path | None = None
    access_log: bool = False
    otlp_endpoint: str | None = None

    max_retries: int = 2
    continue_streams: bool = False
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
