"""The sidecar's own port. It only reports: nothing here changes any state."""

import time
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvroute_common.bus import Bus
from kvroute_common.wire import Tier
from kvroute_sidecar.core import SidecarCore

PREFIX = "kvroute_sidecar_"
COUNTERS = {
    "batches": "Batches of KV events applied.",
    "replayed_batches": "Batches that came from the replay socket.",
    "gaps": "Times a batch came out of sequence.",
    "unfilled_gaps": "Gaps that replay could not fill.",
    "replay_timeouts": "Replay requests that got no answer in time.",
    "engine_restarts": "Restarts of a rank's engine that were noticed.",
    "undecodable_batches": "Batches that could not be decoded, each treated as a gap.",
    "wrong_rank_batches": "Batches that named another rank, each treated as a gap.",
    "unreadable_events": "Events that could not be read, each of which cost only its own blocks.",
    "unknown_events": "Events of an unknown type, skipped.",
    "unknown_fields": "Events with a field that is unknown, which was skipped.",
    "unknown_medium_events": "Events about an unknown or remote medium, skipped.",
    "other_group_events": "Events about layers other than the full-attention group, skipped.",
    "ambiguous_events": "Stores with more tokens than their hashes cover, skipped.",
    "partial_blocks": "Blocks smaller than the block size, skipped.",
    "orphan_blocks": "Blocks left out because their place in a prompt is unknown.",
    "malformed_engine_messages": "Frames and pages from the engine that made no sense.",
    "malformed_bus_messages": "Snapshot requests that made no sense.",
    "published_messages": "Messages handed to the bus.",
    "publish_failures": "Messages that the bus did not take.",
    "snapshot_pages": "Snapshot pages served.",
    "snapshot_refusals": "Snapshot requests refused.",
    "checkpoints": "Checkpoints written.",
    "checkpoint_failures": "Checkpoints that could not be written or used.",
}


class SidecarMetrics(Collector):
    def __init__(self, core: SidecarCore, bus: Bus) -> None:
        self._core, self._bus = core, bus

    def collect(self) -> Iterator[Metric]:
        core, bus = self._core, self._bus
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(PREFIX + name, text, core.counts[name])
        yield CounterMetricFamily(
            PREFIX + "bus_dropped_messages",
            "Messages lost by falling behind.",
            bus.dropped_messages,
        )
        for name, text, value in (
            ("bus_connected", "Whether the bus is connected.", bus.connected),
            ("ready", "Whether the engine is healthy and not draining.", core.state == "ready"),
            ("problem", "Whether /readyz names a problem.", bool(core.problem)),
        ):
            yield GaugeMetricFamily(PREFIX + name, text, value)
        blocks = GaugeMetricFamily(PREFIX + "blocks", "Blocks mirrored.", labels=["rank", "tier"])
        complete = GaugeMetricFamily(
            PREFIX + "complete", "Whether no event of the rank was missed.", labels=["rank"]
        )
        for number, rank in enumerate(core.ranks):
            complete.add_metric([str(number)], rank.is_complete(time.monotonic()))
            for tier in Tier:
                held = len(rank.cache.mirror.held[tier])
                blocks.add_metric([str(number), tier.name.lower()], held)
        yield from (blocks, complete)


def make_runner(core: SidecarCore, bus: Bus) -> web.AppRunner:
    metrics = SidecarMetrics(core, bus)

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        body = {"state": core.state} | ({"problem": core.problem} if core.problem else {})
        return web.json_response(body, status=200 if core.state == "ready" else 503)

    async def show_metrics(request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(metrics), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    app = web.Application()
    app.add_routes(
        [
            web.get("/healthz", healthz),
            web.get("/readyz", readyz),
            web.get("/metrics", show_metrics),
        ]
    )
    return web.AppRunner(app, access_log=None, shutdown_timeout=1)
