"""`kvroute mocker`."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from kvroute_common import wire
from kvroute_common.flags import PORT, Number
from kvroute_common.serving import run_until_signalled
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.nodes import Node
from kvroute_mocker.profiles import host_cache_option, profile_option
from kvroute_mocker.server import Mocker

log = logging.getLogger(__name__)
DEFAULTS = MockerConfig()


@click.command()
@click.option("--model", default=DEFAULTS.model, help="The name under which it serves.")
@click.option(
    "--engine",
    type=click.Choice(get_args(wire.Engine)),
    default=DEFAULTS.engine,
    help="Whose routes, events and metrics it speaks.",
)
@click.option("--host", default=DEFAULTS.host, help="Address to listen on.")
@click.option("--port", type=PORT, default=8000, help="HTTP port.")
@click.option(
    "--events",
    metavar="ZMQ_ADDR",
    help="Publish KV events here; DP rank r takes the port plus r. Without it there are none, "
    "but for trtllm's polled ones.",
)
@click.option("--events-connect", is_flag=True, help="Connect to --events instead of binding it.")
@click.option("--replay", metavar="ZMQ_ADDR", help="Replay missed events here.")
@click.option(
    "--buffer-steps",
    type=click.IntRange(1, 1_000_000),
    default=DEFAULTS.buffer_steps,
    help="Event batches kept for replay or polling.",
)
@click.option(
    "--tokenizer", metavar="ID_OR_DIR", default=DEFAULTS.tokenizer, help="Tokenizer to use."
)
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Jinja template to use instead of the tokenizer's.",
)
@click.option("--adapter", "adapters", multiple=True, help="A LoRA adapter to serve. Repeatable.")
@click.option("--api-key", help="Demand this bearer token.")
@click.option(
    "--block-size",
    type=click.IntRange(1, 65_536),
    default=DEFAULTS.block_size,
    help="Tokens in a KV block.",
)
@click.option(
    "--cache-tokens",
    type=click.IntRange(2, 2**31),
    default=DEFAULTS.cache_tokens,
    help="Size of each DP rank's KV cache.",
)
@host_cache_option
@click.option(
    "--dp-size",
    type=click.IntRange(1, wire.MAX_RANKS),
    default=DEFAULTS.dp_size,
    help="Data-parallel ranks, each with its own cache.",
)
@click.option(
    "--max-num-seqs",
    type=click.IntRange(1, 65_536),
    default=DEFAULTS.max_num_seqs,
    help="Most sequences in a rank's batch.",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(2, 2**24),
    show_default="131072, or the cache if smaller",
    help="Most tokens in a prompt and its output.",
)
@profile_option
@click.option(
    "--speedup",
    type=Number(0.001, 1_000_000),
    default=DEFAULTS.speedup,
    help="Run this many times faster than the profile.",
)
@click.option(
    "--startup-seconds",
    type=Number(0, 86_400),
    default=DEFAULTS.startup_seconds,
    help="Answer 503 for this long, like an engine that loads a model.",
)
@click.option(
    "--role",
    type=click.Choice(get_args(wire.Role)),
    default=DEFAULTS.role,
    help="Its part in disaggregated serving.",
)
@click.option(
    "--bootstrap-port",
    type=PORT,
    show_default="8998 for sglang, else any free port",
    help="Where decode workers fetch KV from this one.",
)
@click.option(
    "--handoff-seconds",
    type=Number(0.01, 86_400),
    show_default="300 for sglang, else 30",
    help="How long one side of a hand-off waits for the other.",
)
@click.option(
    "--nnodes",
    type=click.IntRange(1, 64),
    default=1,
    help="Processes that make up the worker. The first serves, and the others only keep it up.",
)
@click.option("--node-rank", type=click.IntRange(0, 63), default=0, help="This one's place.")
@click.option("--master-addr", default="127.0.0.1", help="Where the first one awaits the others.")
@click.option("--master-port", type=PORT, default=29501, help="The port there.")
def command(nnodes: int, node_rank: int, master_addr: str, master_port: int, **flags: Any) -> None:
    """Run a simulated engine: a real scheduler and wire, with no model and no GPU.

    \b
    Examples:
      kvroute mocker --model demo --port 8001 --events tcp://127.0.0.1:5557
      kvroute mocker --engine sglang --role prefill --port 8002 --speedup 10
    """
    config = MockerConfig(**flags)

    async def serve(stop: asyncio.Event) -> None:
        async with Mocker(config) as mocker:
            fields = {"engine": config.engine, "url": mocker.url, "events": mocker.events}
            log.info("serving %s", config.model, extra={"fields": fields})
            await stop.wait()
            await mocker.drain()

    run_until_signalled(partial(Node(nnodes, node_rank, master_addr, master_port).run, serve))
