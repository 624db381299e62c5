"""A real SGLang's requests and events through the sidecar's core and the router."""

import base64

from kvroute_common import wire
from kvroute_router.base.errors import ApiError
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.base import Description
from support.directed import directed
from support.prompt_cases import SMOL, TOOLS_TEMPLATE, capture, unpack

BLOCK_SIZE = 16
ROWS = [
    row
    for row in capture("sglang-set")
    if row.get("cached_tokens") is not None and row["scenario"] != "load"
]
REFUSED = {
    "cache_salt/messages-new-salt": "cache_salt_unsupported",
    "lora/responses-colon": "adapter_unsupported",
    "lora/responses-lora-path": "adapter_unsupported",
}
# They, or the request before, were recorded as sent. The router would have changed them.
EDITED = {
    "cache_salt/extra-key-again",
    "cache_salt/same-prompt-without-key",
    "lora/messages-lora-path",
}


async def test_every_request_is_predicted_exactly_or_refused():
    address = {"engine_url": "http://engine:8000", "events": "tcp://engine:5557"}
    sidecar = SidecarCore(SidecarConfig(pool="p", worker_id="w", engine="sglang", **address), 1, 0)
    sidecar.on_health(True, 0)
    described = {"models": ("smol",), "adapters": ("adapter-1",), "version": "0.5.23"}
    sidecar.on_description(Description(block_size=1, **described))
    events, applied, now = capture("sglang-set", "zmq.jsonl"), 0, 0
    predicted, reported, refused = {}, {}, {}
    async with directed(SMOL, chat_template=TOOLS_TEMPLATE) as router:
        fleet = router.core.fleet
        for row in ROWS:
            for event in events[applied : row["zmq_before"]]:
                sidecar.on_event_frames(0, list(map(base64.b64decode, event["frames"])), now)
            applied, now = row["zmq_before"], now + 2 * wire.HEARTBEAT_SECONDS
            for message in sidecar.poll(now).messages:
                fleet.on_message(wire.encode(message), now)
            for fetch in fleet.snapshots.due(now):
                fleet.snapshots.on_reply(fetch, sidecar.answer_snapshot(fetch.payload, now), now)

            name = f"{row['scenario']}/{row['name']}"
            try:
                request = (await router.prepare(row["path"], row["request"])).request
            except ApiError as error:
                refused[name] = error.code
                continue
            if row["prompt_token_ids"]:
                assert unpack(request.prompts[0].tokens) == row["prompt_token_ids"], name
            if name not in EDITED:
                held = router.core.preview(request, now).main.cached_tokens
                predicted[name] = min(held, (request.prompt_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE)
                reported[name] = row["cached_tokens"] // BLOCK_SIZE * BLOCK_SIZE

    assert len(ROWS) == 105
    assert refused == REFUSED
    assert predicted == reported
