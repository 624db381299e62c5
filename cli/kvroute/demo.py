"""`kvroute demo`: the real router and sidecars in front of simulated engines."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from typing import NamedTuple, TypeVar

import click
import msgspec

from kvroute.local_pool import local_pool
from kvroute_bench.live.replay import replay
from kvroute_bench.progress import progress_bar
from kvroute_bench.report import Summary, Tally, format_json, format_table
from kvroute_bench.traces.trace import Trace
from kvroute_bench.traces.workloads import generate
from kvroute_common.errors import UserError
from kvroute_common.flags import PORT
from kvroute_common.serving import run_until_signalled
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.server import Mocker
from kvroute_router.app import Router
from kvroute_router.config import RouterConfig
from kvroute_router.prompts import load_encoder
from kvroute_sidecar.config import SidecarConfig

T = TypeVar("T")

MODEL = "demo"
ENGINES = 8
REQUESTS = 320
REQUESTS_PER_SECOND = 32
# Short answers leave the CPU to the engines' clocks, on a machine with one core to spare.
OUTPUT_TOKENS = 16
ANY_ZMQ_PORT = "tcp://127.0.0.1:0"
TTFT_FIELDS = ("ttft_mean_ms", "ttft_p50_ms", "ttft_p90_ms", "ttft_p99_ms")


class SimulatedPool(NamedTuple):
    router: Router
    engines: list[Mocker]


@contextlib.asynccontextmanager
async def _simulated_pool(config: RouterConfig) -> AsyncIterator[SimulatedPool]:
    engine_config = MockerConfig(model=MODEL, events=ANY_ZMQ_PORT, replay=ANY_ZMQ_PORT)
    encoder = load_encoder("builtin")
    async with contextlib.AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(Mocker(engine_config, encoder)) for _ in range(ENGINES)
        ]
        sidecars = [
            SidecarConfig(
                pool=config.pool,
                worker_id=f"engine-{number}",
                engine_url=engine.url,
                events=engine.events,
                replay=engine.replay,
            )
            for number, engine in enumerate(engines)
        ]
        router = await stack.enter_async_context(local_pool(config, sidecars))
        yield SimulatedPool(router, engines)


async def _measure(pool: SimulatedPool, trace: Trace) -> Summary:
    """Hit rate and TTFT are the engines' own; the rest is what the client saw."""
    await pool.router.wait_until_ready()
    with progress_bar(f"{pool.router.config.policy:<11}", len(trace.requests)) as step:
        seen = await replay(trace, pool.router.url, form="chat", prompt_seed=0, on_done=step)
    tally = Tally()
    for sample in (sample for engine in pool.engines for sample in engine.take_samples()):
        tally.served(sample.ttft_seconds, sample.prompt_tokens, sample.cached_tokens, None)
    measured = tally.summary(seen.duration_s)
    figures = {name: getattr(measured, name) for name in ("hit_rate", *TTFT_FIELDS)}
    return msgspec.structs.replace(seen, **figures)


async def _compare(pool: SimulatedPool) -> dict[str, Summary]:
    chats = generate("chat", REQUESTS).at_rate(REQUESTS_PER_SECOND)
    trace = Trace([each._replace(output_tokens=OUTPUT_TOKENS) for each in chats.requests])
    click.echo(
        f"Sending the same {REQUESTS} chat turns through two routers,"
        f" each with {ENGINES} simulated engines of its own.",
        err=True,
    )
    plain = replace(
        pool.router.config, policy="round-robin", host="127.0.0.1", port=0, admin_port=0
    )
    async with _simulated_pool(plain) as baseline:
        round_robin = await _measure(baseline, trace)
    return {"kv": await _measure(pool, trace), "round-robin": round_robin}


async def _unless_stopped(work: Coroutine[None, None, T], stop: asyncio.Event) -> T | None:
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        stopping.cancel()
        await asyncio.wait([working, stopping])
    return None if working.cancelled() else working.result()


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
        return f"\nWithout --exit the kv router goes on serving, and answers:\n\n{curl}"
    return (
        f"\nThe kv router is still serving. Try it:\n\n{curl}\n\n"
        f"Its dashboard is at {router.admin_url}/ and Ctrl-C stops it."
    )


@click.command("demo")
@click.option("--host", default="127.0.0.1", help="Address for the kv router to listen on.")
@click.option("--port", type=PORT, help="Its port for requests.  [default: 8000, if free]")
@click.option("--admin-port", type=PORT, help="Its dashboard's port.  [default: 9000, if free]")
@click.option("--exit", "exits", is_flag=True, help="Stop after the comparison.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def command(
    host: str, port: int | None, admin_port: int | None, exits: bool, as_json: bool
) -> None:
    """Compare kv with round-robin on simulated engines, then keep serving.

    It needs no GPU, no download and no other program.

    \b
    Examples:
      kvroute demo
      kvroute demo --exit --json
    """
    if logging.root.level == logging.INFO:
        # Sixteen sidecars' news would bury the result.
        logging.root.setLevel(logging.WARNING)
    config = RouterConfig(
        pool="demo",
        tokenizer="builtin",
        min_workers=ENGINES,
        host=host,
        port=_usual_port_if_free(host, RouterConfig.port) if port is None else port,
        admin_port=(
            _usual_port_if_free(host, RouterConfig.admin_port) if admin_port is None else admin_port
        ),
    )

    async def main(stop: asyncio.Event) -> None:
        async with _simulated_pool(config) as pool:
            results = await _unless_stopped(_compare(pool), stop)
            if results is None:
                return
            click.echo(format_json(results) if as_json else f"\n{format_table(results)}")
            if failed := sum(summary.failed for summary in results.values()):
                raise UserError(f"{failed} of the demo's requests failed")
            click.echo(_invitation(pool.router, is_serving=not exits), err=as_json)
            if not exits:
                await stop.wait()

    run_until_signalled(main)
