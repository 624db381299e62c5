"""`kvroute watch`, and the flags that `kvroute serve` shares with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from kvroute_common.bus import Bus
from kvroute_common.bus.options import nats_connect_options
from kvroute_common.dns import DnsName, parse_dns_name
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.serving import run_until_signalled
from kvroute_common.wire import Engine
from kvroute_sidecar.command import key_file_option, key_option
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.watcher import Watcher, WatcherConfig

_OPTIONS = (
    click.option(
        "--discover-dns",
        metavar="NAME:PORT",
        callback=parse_dns_name,
        help="Follow the engine at each of this name's addresses, as they come and go.",
    ),
    click.option(
        "--ready-dns",
        metavar="NAME:PORT",
        callback=parse_dns_name,
        help="Lists those that are ready. One that leaves it gets no new requests.",
    ),
    click.option(
        "--events-port",
        type=click.IntRange(0, 65535),
        default=WatcherConfig.events_port,
        help="Where those engines publish KV events; rank r is at port + r. 0 for none.",
    ),
    click.option(
        "--replay-port",
        type=click.IntRange(0, 65535),
        default=WatcherConfig.replay_port,
        help="Their replay socket, for lost events. 0 for none.",
    ),
)


def discovery_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def watcher_config(
    discover_dns: DnsName,
    ready_dns: DnsName | None,
    events_port: int,
    replay_port: int,
    **shared: Any,
) -> WatcherConfig:
    """Raises UserError now for what would fail only once an engine is found."""
    config = WatcherConfig(
        shared=SidecarConfig(worker_id="any", engine_url="http://any", **shared),
        discover_dns=discover_dns,
        ready_dns=ready_dns,
        events_port=events_port,
        replay_port=replay_port,
    )
    config.sidecar("any")
    return config


@click.command("watch")
@click.option("--pool", default="default", help="The pool that routers and sidecars share.")
@discovery_options
@click.option(
    "--engine", type=click.Choice(get_args(Engine)), default=DEFAULT_ENGINE, help="Their dialect."
)
@key_option
@key_file_option
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep checkpoints here, so that a restart still knows the caches.",
)
@nats_connect_options
def command(connect: Callable[[], Bus], **settings: Any) -> None:
    """Do a sidecar's work for every engine that a DNS name lists, from another host.

    Run one for a pool. The engines' events carry prompts across the network in clear.

    \b
    Example:
      kvroute watch --pool qwen --discover-dns my-vllm.prod.svc:8000 --state-dir state
    """
    if settings["discover_dns"] is None:
        raise click.UsageError("Missing option '--discover-dns'.")
    run_until_signalled(Watcher(watcher_config(**settings), connect).run)
