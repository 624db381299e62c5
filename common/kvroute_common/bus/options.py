"""The NATS flags that routers and sidecars share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvroute_common.bus.nats import NatsBus
from kvroute_common.bus.settings import Security, parse_servers

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option(
        "--nats",
        default="nats://127.0.0.1:4222",
        metavar="URL[,URL...]",
        help="NATS servers of one cluster. They need not be up yet.",
    ),
    click.option("--nats-user", help="NATS user name."),
    click.option("--nats-password", help="NATS password. Best set as KVROUTE_NATS_PASSWORD."),
    click.option("--nats-creds", type=_FILE, help="NATS credentials file (JWT and NKey seed)."),
    click.option("--nats-ca", type=_FILE, help="CA certificate of NATS. Makes TLS required."),
    click.option("--nats-cert", type=_FILE, help="Client certificate for NATS."),
    click.option("--nats-key", type=_FILE, help="Key of --nats-cert, if not in the same file."),
    click.option("--nats-tls-first", is_flag=True, help="For a NATS with handshake_first set."),
)


def nats_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags, and calls the command with `bus`, not yet started, in their place."""

    @functools.wraps(command)
    def with_bus(*arguments: Any, connect: Callable[[], NatsBus], **others: Any) -> None:
        command(*arguments, bus=connect(), **others)

    return nats_connect_options(with_bus)


def nats_connect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise with `connect`, which makes a new bus each time."""

    @functools.wraps(command)
    def with_connect(
        *arguments: Any,
        nats: str,
        nats_user: str | None,
        nats_password: str | None,
        nats_creds: Path | None,
        nats_ca: Path | None,
        nats_cert: Path | None,
        nats_key: Path | None,
        nats_tls_first: bool,
        **others: Any,
    ) -> None:
        security = Security(nats_creds, nats_ca, nats_cert, nats_key, nats_tls_first)
        security.check()
        servers = parse_servers(nats, nats_user, nats_password)
        command(*arguments, connect=lambda: NatsBus(servers, security), **others)

    decorated: Callable[..., None] = with_connect
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
