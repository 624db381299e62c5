"""The router as a real Envoy's endpoint picker, beside the same router as a proxy."""

from collections.abc import Sequence

from benchmarks.report import Row
from benchmarks.rig import envoy, routers
from benchmarks.rig.load import Client, Vocabulary
from benchmarks.rig.processes import Rig, Setup
from benchmarks.rig.routers import Router
from benchmarks.rig.workers import Engine
from benchmarks.rows import cost, routing

PROXY = "the proxy"


async def _behind_envoy(rig: Rig, engines: Sequence[Engine]) -> Router:
    """`pid` is the router's, so Envoy's own CPU is left out."""
    port, picker_port = rig.free_port(), rig.free_port()
    router = await routers.kvroute(rig, engines, flags=("--picker-port", picker_port))
    rig.spawn("envoy", *envoy.command(port, picker_port))
    client = Client(rig.http, f"http://127.0.0.1:{port}")
    await rig.until(client.serves, "Envoy's first answer")
    return router._replace(client=client)


async def measure(setup: Setup) -> list[Row]:
    ways: dict[str, routers.Start] = {"picker": _behind_envoy, "proxy": routers.kvroute}
    ours, theirs = [await cost.router_costs(setup, *way) for way in ways.items()]
    rows = [
        Row(f"{what}, as a picker", "µs", ours[what], peer=PROXY, peers_figure=theirs[what])
        for what in (cost.SHORT, cost.CHUNK, cost.UNSEEN)
    ]
    what, arrivals, speed = "16k-token documents", list(routing.questions_about_documents()), 1
    if setup.trace:
        what, arrivals, speed = "conversation trace at 3x", routing.read_trace(setup.trace), 3
    requests = list(routing.schedule_of(arrivals, speed, Vocabulary(setup.peers.model)))
    picked, proxied = [await routing.replay(setup, *way, requests) for way in ways.items()]
    # Within two points.
    limit, hit_rates = 1 - 0.02 / proxied.hit_rate, (100 * picked.hit_rate, 100 * proxied.hit_rate)
    return [
        *rows,
        Row(f"Hit rate as a picker, {what}", "%", hit_rates[0], limit, True, PROXY, hit_rates[1]),
    ]
