"""Real vLLM events through the sidecar's core and the router, against vLLM's own hit counts."""

import base64

from kvroute_common import wire
from kvroute_router.routing.request import RouteRequest
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.base import Description
from support.pool import Pool
from support.prompt_cases import capture

BLOCK_SIZE = 64


def test_predicted_hits_equal_vllms_across_tools_adapters_salts_and_routes(smol_with_tools):
    pool = Pool(workers=0)
    address = {"engine_url": "http://engine:8000", "events": "tcp://engine:5557"}
    sidecar = SidecarCore(SidecarConfig(pool="p", worker_id="w", **address), 1, pool.now)
    sidecar.on_health(True, pool.now)
    sidecar.on_description(Description(models=("smol-b",), adapters=("adapter-1",)))
    events, applied = capture("vllm-set-b", "zmq.jsonl"), 0
    predicted, reported = {}, {}
    for row in capture("vllm-set-b"):
        for event in events[applied : row["zmq_before"]]:
            sidecar.on_event_frames(0, list(map(base64.b64decode, event["frames"])), pool.now)
        applied = row["zmq_before"]
        pool.now += 2 * wire.HEARTBEAT_SECONDS
        for message in sidecar.poll(pool.now).messages:
            pool.fleet.on_message(wire.encode(message), pool.now)
        for fetch in pool.fleet.snapshots.due(pool.now):
            reply = sidecar.answer_snapshot(fetch.payload, pool.now)
            pool.fleet.snapshots.on_reply(fetch, reply, pool.now)

        body = row["request"]
        request = RouteRequest(
            arrived_at=pool.now,
            prompts=smol_with_tools.encode(row["path"], body, "vllm"),
            model=body["model"],
            cache_salt=body.get("cache_salt"),
        )
        held = pool.core.preview(request, pool.now).main.cached_tokens
        # vLLM computes a prompt's last token even when it holds the block.
        predicted[row["name"]] = min(held, (request.prompt_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE)
        reported[row["name"]] = row["cached_tokens"]

    assert predicted == reported
    assert (reported["split/adapter-first"], reported["split/adapter-again"]) == (0, 128)
