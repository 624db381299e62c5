"""The command-line flags of the public port."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvroute_common.flags import Seconds
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.requests.keys import ATTRIBUTES_HELP

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_TIMEOUT = Seconds(min=0, min_open=True)
_POSITIVE = click.IntRange(min=1)

# A flag is named after its field of ProxySettings, which also holds its default.
_FLAGS: dict[str, tuple[Any, str]] = {
    "api_keys_file": (
        _FILE,
        "Require one of these API keys: one a line, optionally followed by "
        f"{ATTRIBUTES_HELP}. Reloaded when it changes.",
    ),
    "engine_api_key": (click.STRING, "Send this key to engines in place of the client's."),
    "engine_api_key_file": (
        click.Path(exists=True, path_type=Path),
        "Or these keys, one a line, in a file or a folder of files. Each engine gets the one "
        "that it takes. Read again when an engine refuses a key.",
    ),
    "tls_cert": (_FILE, "Serve HTTPS with this PEM certificate chain. Reloaded when it changes."),
    "tls_key": (_FILE, "The certificate's PEM private key, unless --tls-cert holds it too."),
    "engine_ca": (_FILE, "Relay to https:// engines that this PEM authority has certified."),
    "cors_origins": (
        click.STRING,
        "Let web pages of these origins call the router, such as https://chat.example.com. "
        "Commas separate them, and * is any.",
    ),
    "access_log": (click.BOOL, "Log one line for each request."),
    "otlp_endpoint": (
        click.STRING,
        "Send a span for each request to this OTLP/HTTP collector, such as "
        "http://localhost:4318. Needs kvroute[otel].",
    ),
    "max_retries": (click.IntRange(0, 10), "Other workers to try after one fails a request."),
    "continue_streams": (click.BOOL, "Continue a broken plain-text stream on another worker."),
    "drain_seconds": (Seconds(min=0), "On SIGTERM, how long open requests may still take."),
    "connect_timeout_seconds": (_TIMEOUT, "How long connecting to an engine may take."),
    "first_token_timeout_seconds": (_TIMEOUT, "How long a stream may wait for its first token."),
    "idle_timeout_seconds": (_TIMEOUT, "How long an engine or a client may stall a reply."),
    "reply_timeout_seconds": (_TIMEOUT, "How long a reply that is not streamed may take."),
    "upload_timeout_seconds": (_TIMEOUT, "How long a client may take to send its request."),
    "max_body_bytes": (_POSITIVE, "The largest request body."),
    "max_buffered_bytes": (_POSITIVE, "The most bytes of request bodies to hold at once."),
    "max_connections": (_POSITIVE, "The most client connections to keep open."),
}


def proxy_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, and passes it one argument: `proxy_settings`."""

    @functools.wraps(command)
    def with_settings(*args: Any, **kwargs: Any) -> Any:
        settings = ProxySettings(**{name: kwargs.pop(name) for name in _FLAGS})
        if settings.tls_key and not settings.tls_cert:
            raise click.UsageError("--tls-key needs --tls-cert.")
        if (url := settings.otlp_endpoint) and not url.startswith(("http://", "https://")):
            raise click.UsageError("--otlp-endpoint must begin with http:// or https://.")
        if settings.max_body_bytes > settings.max_buffered_bytes:
            raise click.UsageError("--max-body-bytes cannot be more than --max-buffered-bytes.")
        return command(*args, proxy_settings=settings, **kwargs)

    decorated: Callable[..., Any] = with_settings
    for name, (kind, text) in reversed(_FLAGS.items()):
        flag, default = "--" + name.replace("_", "-"), getattr(ProxySettings, name)
        shape: dict[str, Any] = {"is_flag": True} if kind is click.BOOL else {"type": kind}
        decorated = click.option(flag, default=default, help=text, **shape)(decorated)
    return decorated
