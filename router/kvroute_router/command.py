"""`kvroute router`."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kvroute_common.bus import Bus
from kvroute_common.bus.options import nats_options
from kvroute_common.serving import run_until_signalled
from kvroute_router.app import Router
from kvroute_router.config import RouterConfig
from kvroute_router.options import pool_options, router_options


@click.command("router")
@click.option(
    "--models",
    "models_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML or JSON file of pools and routes to serve. It is read again when it changes.",
)
@pool_options
@nats_options
@router_options
def command(config: RouterConfig, bus: Bus, **pool_settings: Any) -> None:
    """Index the workers' KV caches, and send each request where it will run soonest.

    \b
    Examples:
      kvroute router --nats nats://127.0.0.1:4222 --pool qwen --tokenizer Qwen/Qwen3-8B
      kvroute router --pool qwen --host 0.0.0.0 --admin-host 127.0.0.1 --min-workers 4
      kvroute router --nats nats://127.0.0.1:4222 --models models.yaml
    """

    async def main(stop: asyncio.Event) -> None:
        async with Router(replace(config, **pool_settings), bus).running() as router:
            await router.serve_until(stop)

    run_until_signalled(main)
