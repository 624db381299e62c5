"""`kvroute demo`: a simulated comparison, then a real router and sidecars to try."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator

import click

from kvroute import headline
from kvroute.local_pool import local_pool
from kvroute_bench.live.replay import replay
from kvroute_bench.report import format_json
from kvroute_bench.traces.users import Crowd
from kvroute_bench.traces.workloads import generate
from kvroute_common.flags import PORT
from kvroute_common.serving import run_until_signalled, until_one_ends
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router.app import Router
from kvroute_router.config import RouterConfig
from kvroute_router.prompts import load_encoder
from kvroute_sidecar.config import SidecarConfig

MODEL = "demo"
ANY_ZMQ_PORT = "tcp://127.0.0.1:0"
# The live pool is the simulated one in small. Its agents give the dashboard something to show,
# and are few enough to fit, so that a visitor's request does not wait behind them.
SCALE_DOWN = 8
AGENTS = Crowd(users=24, seconds=365 * 86_400, joining_s=5)
AGENTS_SPEED = 3
AGENTS_TURNS = 3000


@contextlib.asynccontextmanager
async def _live_pool(config: RouterConfig) -> AsyncIterator[Router]:
    engine_config = MockerConfig(
        model=MODEL,
        cache_tokens=headline.CACHE_TOKENS // SCALE_DOWN,
        events=ANY_ZMQ_PORT,
        replay=ANY_ZMQ_PORT,
    )
    encoder = load_encoder("builtin")
    async with contextlib.AsyncExitStack() as stack:
        sidecars = []
        for number in range(headline.WORKERS):
            engine = await stack.enter_async_context(Mocker(engine_config, encoder))
            sidecars.append(
                SidecarConfig(
                    pool=config.pool,
                    worker_id=f"engine-{number}",
                    engine_url=engine.url,
                    events=engine.events,
                    replay=engine.replay,
                )
            )
        yield await stack.enter_async_context(local_pool(config, sidecars))


async def _play_agents(router: Router) -> None:
    trace = generate("coding", AGENTS_TURNS).scaled_down(SCALE_DOWN).sped_up(AGENTS_SPEED)
    await router.wait_until_ready()
    await replay(trace, router.url, form="chat", crowd=AGENTS)


def _usual_port_if_free(host: str, port: int) -> int:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return 0
    return port


def _invitation(router: Router, is_serving: bool) -> str:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
    curl = (
        f"curl -i {router.url}/v1/chat/completions -H 'Content-Type: application/json'"
        f" -d '{json.dumps(body)}'"
    )
    if not is_serving:
        return f"\nWithout --exit a real router goes on serving, and answers:\n\n{curl}"
    return (
        f"\nA real router is now serving {headline.WORKERS} small simulated engines."
        f" {AGENTS.users} agents use it,\nat 1/{SCALE_DOWN} of full size and with shorter"
        f" pauses. Try it:\n\n{curl}\n\n"
        f"Its dashboard is at {router.admin_url}/ and Ctrl-C stops it."
    )


@click.command("demo")
@click.option("--host", default="127.0.0.1", help="Address for the router to listen on.")
@click.option("--port", type=PORT, help="Its port for requests.  [default: 8000, if free]")
@click.option("--admin-port", type=PORT, help="Its dashboard's port.  [default: 9000, if free]")
@click.option("--exit", "exits", is_flag=True, help="Stop after the comparison.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def command(
    host: str, port: int | None, admin_port: int | None, exits: bool, as_json: bool
) -> None:
    """Simulate coding agents with and without kvroute, then serve an endpoint to try.

    It needs no GPU, no download and no other program.

    \b
    Examples:
      kvroute demo
      kvroute demo --exit --json
    """
    if logging.root.level == logging.INFO:
        # The sidecars' news would bury the result.
        logging.root.setLevel(logging.WARNING)
    config = RouterConfig(
        pool="demo",
        tokenizer="builtin",
        min_workers=headline.WORKERS,
        host=host,
        port=_usual_port_if_free(host, RouterConfig.port) if port is None else port,
        admin_port=(
            _usual_port_if_free(host, RouterConfig.admin_port) if admin_port is None else admin_port
        ),
    )

    async def present(router: Router) -> None:
        click.echo(headline.introduction(), err=as_json)
        results = await headline.compare()
        click.echo(format_json(results) if as_json else f"\n{headline.conclusion(results)}")
        await router.wait_until_ready()
        click.echo(_invitation(router, is_serving=not exits), err=as_json)
        if not exits:
            await asyncio.Event().wait()

    async def main(stop: asyncio.Event) -> None:
        async with _live_pool(config) as router:
            await until_one_ends(stop.wait(), present(router), _play_agents(router))

    run_until_signalled(main)
