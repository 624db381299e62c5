"""`kvroute sidecar`."""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any, get_args

import click

from kvroute_common.bus import Bus
from kvroute_common.bus.options import nats_options
from kvroute_common.engines import DEFAULT_ENGINE
from kvroute_common.serving import run_until_signalled
from kvroute_common.wire import MAX_RANKS, Engine, Role
from kvroute_sidecar.app import run_sidecar
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.supervisor import SUPERVISOR_VARIABLE, become_supervisor

_FOLDER = click.Path(file_okay=False, path_type=Path)
key_option = click.option(
    "--engine-api-key", help="The engine's key. Best set as KVROUTE_ENGINE_API_KEY."
)
key_file_option = click.option(
    "--engine-api-key-file",
    type=click.Path(exists=True, path_type=Path),
    help="Or the keys to try, one a line. Read again when the engine refuses one.",
)


@click.command()
@click.option("--pool", default="default", help="The pool that routers and sidecars share.")
@click.option(
    "--worker-id",
    default=socket.gethostname,
    show_default="the host name",
    help="This worker's name, unique in the pool.",
)
@click.option(
    "--engine", type=click.Choice(get_args(Engine)), default=DEFAULT_ENGINE, help="Its dialect."
)
@click.option("--engine-url", required=True, metavar="URL", help="The engine's HTTP address.")
@key_option
@key_file_option
@click.option(
    "--advertise-url",
    metavar="URL",
    show_default="--engine-url",
    help="The engine's address as routers reach it.",
)
@click.option(
    "--events",
    metavar="ZMQ_ADDR",
    help="Connect here for KV events; rank r is at port + r. TensorRT-LLM is polled without it.",
)
@click.option("--events-bind", metavar="ZMQ_ADDR", help="Listen here for an engine that connects.")
@click.option("--replay", metavar="ZMQ_ADDR", help="The engine's replay socket, for lost events.")
@click.option(
    "--rank-hosts",
    metavar="HOST,...",
    callback=lambda context, option, value: tuple(value.split(",")) if value else (),
    help="For a worker on several nodes: each rank's host, for --events and --replay.",
)
@click.option(
    "--dp-size",
    type=click.IntRange(1, MAX_RANKS),
    show_default="what the engine reports",
    help="Data-parallel ranks.",
)
@click.option("--role", type=click.Choice(get_args(Role)), default="both", help="Its work.")
@click.option(
    "--bootstrap-port",
    type=click.IntRange(1, 65535),
    default=SidecarConfig.bootstrap_port,
    help="An SGLang prefill worker's --disaggregation-bootstrap-port.",
)
@click.option(
    "--batch-window-ms",
    type=click.IntRange(1, 500),
    default=round(SidecarConfig.batch_window_seconds * 1000),
    help="Send a rank's cache changes at most this often. Raise it in a very large pool.",
)
@click.option(
    "--adapters-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep these LoRA adapters loaded: a YAML list of {name, path}, read again as it changes.",
)
@click.option("--state-dir", type=_FOLDER, help="Keep a checkpoint here, to outlive a restart.")
@click.option(
    "--drain-dir",
    type=_FOLDER,
    help="Drain when a file named drain appears here, and then create one named done.",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 86_400),
    default=int(SidecarConfig.drain_seconds),
    help="The longest that a drain waits for requests.",
)
@click.option("--supervise", is_flag=True, help="Start the sidecar again whenever it ends.")
@click.option("--host", default="127.0.0.1", help="Address for /healthz, /readyz and /metrics.")
@click.option("--port", type=click.IntRange(0, 65535), default=9100, help="Their port.")
@nats_options
def command(bus: Bus, supervise: bool, batch_window_ms: int, **settings: Any) -> None:
    """Mirror one engine's KV cache and load, and publish them to routers over NATS.

    The sidecar, its engine and NATS can start in any order.

    \b
    Examples:
      kvroute sidecar --pool qwen --worker-id w1 --engine-url http://127.0.0.1:8000 \\
          --events tcp://127.0.0.1:5557 --replay tcp://127.0.0.1:5657 --state-dir state
      kvroute sidecar --pool qwen --engine trtllm --engine-url http://127.0.0.1:8000
    """
    config = SidecarConfig(batch_window_seconds=batch_window_ms / 1000, **settings)
    supervisor = os.environ.get(SUPERVISOR_VARIABLE)
    if supervise and not supervisor:
        become_supervisor(click.get_current_context().meta.get("log_format", "text"))

    async def main(stop: asyncio.Event) -> None:
        def stop_if_orphaned() -> None:
            if str(os.getppid()) != supervisor:
                stop.set()
            asyncio.get_running_loop().call_later(1, stop_if_orphaned)

        if supervise:
            stop_if_orphaned()
        await run_sidecar(config, bus, stop)

    run_until_signalled(main)
