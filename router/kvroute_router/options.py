"""The router's flags."""

import functools
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from kvroute_common.dns import parse_dns_name
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.flags import PORT, Seconds
from kvroute_common.wire import Engine
from kvroute_router.config import RouterConfig
from kvroute_router.proxy.options import proxy_options
from kvroute_router.proxy.settings import ProxySettings
from kvroute_router.routing.policies import POLICIES
from kvroute_router.routing.settings import RoutingSettings

_COUNT = click.IntRange(min=0)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

# A flag is named after its field, which also holds its default.
_SERVER_FLAGS: dict[str, tuple[click.ParamType[Any, Any], str]] = {
    "host": (click.STRING, "Address to listen on."),
    "port": (PORT, "Port for OpenAI requests."),
    "admin_port": (PORT, "Port for probes, metrics, /route and the dashboard. It takes no keys."),
    "admin_host": (click.STRING, "Address for the admin port.  [default: --host]"),
    "tokenizer": (
        click.STRING,
        "Hugging Face id, perhaps with @REVISION, a folder, or `builtin`."
        "  [default: the model that workers report]",
    ),
    "chat_template": (_FILE, "The Jinja template that the engines were given, if any."),
    "policy": (click.STRING, f"One of {', '.join(POLICIES)}, or an installed plug-in."),
    "min_workers": (_COUNT, "Workers to wait for before reporting ready."),
    "picker_port": (PORT, "Choose workers for a gateway, over ext_proc. Needs kvroute[gateway]."),
    "picker_tls": (click.BOOL, "Serve that port with TLS, under a self-signed certificate."),
    "reservation_seconds": (Seconds(min=0, min_open=True), "How long a reservation lasts."),
    "record_trace": (
        click.Path(dir_okay=False, path_type=Path),
        "Append a line with no text for each finished request, for `simulate` and `bench`."
        " It stops at 1 GiB.",
    ),
    "shutdown_delay_seconds": (
        Seconds(min=0),
        "After SIGTERM, report unready but go on accepting requests for this long.",
    ),
}
_ROUTING_FLAGS: dict[str, tuple[click.ParamType[Any, Any], str]] = {
    "saturation_tokens": (_COUNT, "Hold requests while their worker has more prefill than this."),
    "queue_requests": (_COUNT, "The most requests to hold. 0 turns the queue off."),
    "queue_bytes": (_COUNT, "The most bytes of requests to hold."),
    "queue_seconds": (Seconds(min=0), "The longest to hold a request for a busy worker."),
    "admission": (
        click.BOOL,
        "Hold a request that is not cached, for up to four times --queue-seconds, while it would"
        " evict conversations that are about to return.",
    ),
    "wake_seconds": (Seconds(min=0), "The longest to hold a request while there is no worker."),
    "session_seconds": (Seconds(min=0), "How long an unused x-session-id stays bound."),
    "learn_speed": (click.BOOL, "Give slower workers less under load."),
    "local_prefill_tokens": (_COUNT, "Skip the prefill pool when no more than this is uncached."),
}


def router_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that `router` and `serve` share, and passes the command them as `config`."""

    @functools.wraps(command)
    def with_config(proxy_settings: ProxySettings, **others: Any) -> None:
        routing = RoutingSettings(**{name: others.pop(name) for name in _ROUTING_FLAGS})
        server = {name: others.pop(name) for name in _SERVER_FLAGS}
        command(config=RouterConfig(routing=routing, proxy=proxy_settings, **server), **others)

    defaults = {f.name: f.default for f in (*fields(RouterConfig), *fields(RoutingSettings))}
    decorated: Callable[..., None] = proxy_options(with_config)
    for name, (kind, text) in reversed({**_SERVER_FLAGS, **_ROUTING_FLAGS}.items()):
        dashed = name.replace("_", "-")
        flag = f"--{dashed}/--no-{dashed}" if kind is click.BOOL else f"--{dashed}"
        decorated = click.option(flag, type=kind, default=defaults[name], help=text)(decorated)
    return decorated


_POOL_OPTIONS = (
    click.option(
        "--pool", default="default", help="The name that this pool's sidecars were given."
    ),
    click.option(
        "--model",
        "models",
        multiple=True,
        metavar="NAME",
        help="A model to list and accept even while no worker serves it. Repeatable.",
    ),
    click.option(
        "--adapter",
        "adapters",
        multiple=True,
        metavar="NAME",
        help="Likewise, a LoRA adapter. Repeatable.",
    ),
    click.option(
        "--adapters-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Likewise, the adapters in the sidecars' file. It is read again as it changes.",
    ),
    click.option(
        "--discover-dns",
        metavar="NAME:PORT",
        callback=parse_dns_name,
        help="Find engines at this name's addresses, even without NATS, and accept no others.",
    ),
    click.option(
        "--discover-prefill-dns",
        metavar="NAME:PORT",
        callback=parse_dns_name,
        help="Likewise, for the prefill pool.",
    ),
    click.option(
        "--engine",
        type=click.Choice(get_args(Engine)),
        default=DEFAULT_ENGINE,
        help="The kind of the engines that are known only from DNS.",
    ),
    click.option(
        "--sidecar-port",
        type=PORT,
        default=0,
        help="Where their sidecars say whether they are draining. With 0, none is asked.",
    ),
    click.option(
        "--tokenizer-optional",
        is_flag=True,
        help="If --tokenizer cannot be read, start anyway and let the engines tokenize.",
    ),
    click.option(
        "--share-load/--no-share-load",
        default=True,
        help="Share load, promised blocks and sessions with the pool's other routers.",
    ),
)


def pool_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that say which workers a pool has."""
    for option in reversed(_POOL_OPTIONS):
        command = option(command)
    return command
