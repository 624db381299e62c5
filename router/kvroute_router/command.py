"""`kvroute router`."""

import asyncio
from dataclasses import replace
from typing import Any, get_args

import click

from kvroute_common.bus import Bus
from kvroute_common.bus.options import nats_options
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.serving import run_until_signalled
from kvroute_common.wire import Engine
from kvroute_router.app import Router
from kvroute_router.config import RouterConfig
from kvroute_router.models.discovery import DnsName
from kvroute_router.options import router_options


def _dns_name(context: click.Context, option: click.Parameter, value: str | None) -> DnsName | None:
    if value is None:
        return None
    name, _, port = value.rpartition(":")
    labels = name.removesuffix(".").split(".")
    is_name = name.isascii() and all(0 < len(label) < 64 for label in labels)
    if not is_name or "/" in name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise click.BadParameter(f"{value!r} is not NAME:PORT, such as qwen-workers.prod.svc:8000.")
    return DnsName(name, int(port))


@click.command("router")
@click.option("--pool", default="default", help="The name that this pool's sidecars were given.")
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="A model to list and accept even while no worker serves it. Repeatable.",
)
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="NAME",
    help="Likewise, a LoRA adapter. Repeatable.",
)
@click.option(
    "--discover-dns",
    metavar="NAME:PORT",
    callback=_dns_name,
    help="Find engines at this name's addresses, even without NATS, and accept no others.",
)
@click.option(
    "--discover-prefill-dns",
    metavar="NAME:PORT",
    callback=_dns_name,
    help="Likewise, for the prefill pool.",
)
@click.option(
    "--engine",
    type=click.Choice(get_args(Engine)),
    default=DEFAULT_ENGINE,
    help="The kind of the engines that are known only from DNS.",
)
@click.option(
    "--share-load/--no-share-load",
    default=True,
    help="Share load, promised blocks and sessions with the pool's other routers.",
)
@nats_options
@router_options
def command(config: RouterConfig, bus: Bus, **pool_settings: Any) -> None:
    """Index the workers' KV caches, and send each request where it will run soonest.

    \b
    Examples:
      kvroute router --nats nats://127.0.0.1:4222 --pool qwen --tokenizer Qwen/Qwen3-8B
      kvroute router --pool qwen --host 0.0.0.0 --admin-host 127.0.0.1 --min-workers 4
    """

    async def main(stop: asyncio.Event) -> None:
        async with Router(replace(config, **pool_settings), bus).running() as router:
            await router.serve_until(stop)

    run_until_signalled(main)
