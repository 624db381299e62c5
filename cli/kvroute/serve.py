"""`kvroute serve`: cache-aware routing with no NATS and no Kubernetes."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from kvroute.local_pool import local_pool
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.errors import UserError
from kvroute_common.serving import run_until_signalled
from kvroute_common.wire import MAX_RANKS, Engine, Role
from kvroute_router.config import RouterConfig
from kvroute_router.options import router_options
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.files import worker_folder
from kvroute_sidecar.watch_command import discovery_options, watcher_config

# Each key of a --worker value: the sidecar's setting, and its type.
WORKER_KEYS: dict[str, tuple[str, click.ParamType[Any, Any]]] = {
    "events": ("events", click.STRING),
    "events-bind": ("events_bind", click.STRING),
    "replay": ("replay", click.STRING),
    "id": ("worker_id", click.STRING),
    "role": ("role", click.Choice(get_args(Role))),
    "dp-size": ("dp_size", click.IntRange(1, MAX_RANKS)),
    "bootstrap-port": ("bootstrap_port", click.IntRange(1, 65535)),
}


def parse_worker(text: str, state_dir: Path | None, **settings: Any) -> SidecarConfig:
    url, *pairs = (part.strip() for part in text.split(","))
    # OpenAI clients are given an engine's address with /v1 at its end.
    url = url.rstrip("/").removesuffix("/v1")
    settings["worker_id"] = url.partition("://")[2] or "worker"
    try:
        for pair in filter(None, pairs):
            key, _, value = pair.partition("=")
            if key not in WORKER_KEYS or not value:
                raise UserError(f"expected KEY=VALUE with a key of {', '.join(WORKER_KEYS)}")
            setting, kind = WORKER_KEYS[key]
            settings[setting] = kind.convert(value, None, None)
        if state_dir is not None:
            settings["state_dir"] = worker_folder(state_dir, settings["worker_id"])
        return SidecarConfig(engine_url=url, **settings)
    except (UserError, click.BadParameter) as error:
        # Whatever comes before an @ may be a password.
        raise UserError(f"in --worker {text.rpartition('@')[2]}: {error}") from None


def _refuse_repeats(sidecars: list[SidecarConfig]) -> None:
    """A copied events address would credit one engine's cache to another."""
    given = {
        "worker": [sidecar.worker_id for sidecar in sidecars],
        "engine": [sidecar.url for sidecar in sidecars],
        "address": [each for s in sidecars for each in (s.events_address, s.replay) if each],
    }
    for what, values in given.items():
        if repeated := [value for value in values if values.count(value) > 1]:
            raise UserError(f"the {what} {repeated[0]} is given twice")


@click.command("serve")
@click.option(
    "--worker",
    "workers",
    multiple=True,
    metavar="URL[,KEY=VALUE...]",
    help=f"An engine. Keys are the sidecar's flags: {', '.join(WORKER_KEYS)}. Repeatable.",
)
@discovery_options
@click.option(
    "--engine",
    type=click.Choice(get_args(Engine)),
    default=DEFAULT_ENGINE,
    help="The engines' kind.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep checkpoints here, so that a restart still knows the caches.",
)
@router_options
def command(
    config: RouterConfig,
    workers: tuple[str, ...],
    engine: Engine,
    state_dir: Path | None,
    **discovery: Any,
) -> None:
    """Run a router and a sidecar for each engine in one process.

    A worker with no events is routed approximately, from what the router has sent to it.

    \b
    Examples:
      kvroute serve --discover-dns my-vllm.prod.svc:8000 --events-port 5557 --replay-port 5558
      kvroute serve --tokenizer Qwen/Qwen3-8B \\
        --worker http://127.0.0.1:8001,events=tcp://127.0.0.1:5557,replay=tcp://127.0.0.1:5657 \\
        --worker http://127.0.0.1:8002,events=tcp://127.0.0.1:5567,replay=tcp://127.0.0.1:5667
    """
    shared: dict[str, Any] = {
        "pool": config.pool,
        "engine": engine,
        "engine_api_key": config.proxy.engine_api_key,
        "engine_api_key_file": config.proxy.engine_api_key_file,
    }
    sidecars = [parse_worker(text, state_dir, **shared) for text in workers]
    _refuse_repeats(sidecars)
    found = None
    if discovery["discover_dns"]:
        found = watcher_config(state_dir=state_dir, **discovery, **shared)
    if bool(sidecars) == bool(found):
        raise click.UsageError("Give either --worker or --discover-dns.")

    async def main(stop: asyncio.Event) -> None:
        async with local_pool(replace(config, mixed_pool=config.pool), sidecars, found) as router:
            await router.serve_until(stop)

    run_until_signalled(main)
