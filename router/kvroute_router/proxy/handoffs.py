"""Each engine's fields for prefilling on one worker and decoding on another.

The functions return changes for `bodies.edit`. What a prefill worker hands over stays opaque.
"""

import secrets
from typing import Any

import msgspec

from kvroute_common.wire import MALFORMED
from kvroute_router.base.bodies import REMOVE
from kvroute_router.base.errors import ApiError, EngineFailure

Changes = dict[str, Any]

NOT_STREAMED: Changes = {"stream": False, "stream_options": REMOVE}

# These name a host that an engine would connect to, or another request's blocks.
_TRANSFER_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),
)


def refuse_client_transfers(body: dict[str, Any]) -> None:
    # vLLM copies its extra arguments to where a connector looks for transfer parameters.
    extra = body.get("vllm_xargs")
    for fields in (body, extra) if isinstance(extra, dict) else (body,):
        for name in _TRANSFER_FIELDS:
            value = fields.get(name)
            if value is None:
                continue
            may_hold_ids = name == "kv_transfer_params" and fields is body
            if may_hold_ids and isinstance(value, dict) and value.keys() <= {"prompt_token_ids"}:
                continue
            message = f"Only the router may set '{name}'."
            raise ApiError(400, "transfer_parameters_refused", message)


class _VllmClientFields(msgspec.Struct):
    kv_transfer_params: dict[str, msgspec.Raw] | None = None
    max_completion_tokens: msgspec.Raw = msgspec.Raw()


class _VllmPrefillReply(msgspec.Struct):
    kv_transfer_params: dict[str, msgspec.Raw] | None = None


def vllm_prefill(request: bytes) -> Changes:
    client = msgspec.json.decode(request, type=_VllmClientFields)
    transfer = {"do_remote_decode": True, "do_remote_prefill": False}
    return {
        "kv_transfer_params": {**(client.kv_transfer_params or {}), **transfer},
        **NOT_STREAMED,
        "max_tokens": 1,
        "max_completion_tokens": 1 if client.max_completion_tokens else REMOVE,
        "min_tokens": REMOVE,
    }


def vllm_decode(request: bytes, reply: bytes) -> Changes:
    """No changes when nothing was handed over: the decode worker then prefills for itself."""
    try:
        transfer = msgspec.json.decode(reply, type=_VllmPrefillReply).kv_transfer_params
    except MALFORMED:
        raise EngineFailure("sent a malformed hand-off") from None
    if not transfer:
        return {}
    client = msgspec.json.decode(request, type=_VllmClientFields)
    return {"kv_transfer_params": {**(client.kv_transfer_params or {}), **transfer}}


def sglang_both(prefill_host: str, bootstrap_port: int, prefill_rank: int, ranks: int) -> Changes:
    # Unless told otherwise, the decode worker looks for the rank `room % ranks`.
    room = secrets.randbits(62) // ranks * ranks + prefill_rank
    return {
        "bootstrap_host": f"[{prefill_host}]" if ":" in prefill_host else prefill_host,
        "bootstrap_port": bootstrap_port or 8998,
        "bootstrap_room": room,
        "disagg_prefill_dp_rank": prefill_rank if ranks > 1 else REMOVE,
    }


class _TrtllmChoice(msgspec.Struct):
    finish_reason: str | None = None
    disaggregated_params: dict[str, Any] | None = None


class _TrtllmPrefillReply(msgspec.Struct):
    choices: tuple[_TrtllmChoice]
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")
    usage: Any = None


def trtllm_prefill() -> Changes:
    return {
        "disaggregated_params": {
            "request_type": "context_only",
            # Above the ids that an engine gives its own requests.
            "disagg_request_id": secrets.randbits(62) | 1 << 62,
        },
        **NOT_STREAMED,
    }


def trtllm_decode(path: str, reply: bytes) -> Changes:
    """No changes when the first token ended the output, since nothing is handed over then."""
    try:
        prefilled = msgspec.json.decode(reply, type=_TrtllmPrefillReply)
    except MALFORMED:
        raise EngineFailure("sent a malformed hand-off") from None
    (choice,) = prefilled.choices
    if choice.finish_reason not in ("length", "not_finished") or not choice.disaggregated_params:
        return {}
    transfer = {**choice.disaggregated_params, "request_type": "generation_only"}
    # Builds that know this field list it in their reply, and the others reject it.
    if "ctx_usage" in transfer:
        transfer["ctx_usage"] = prefilled.usage
    changes: Changes = {"disaggregated_params": transfer}
    if prefilled.prompt_token_ids != msgspec.Raw(b"null"):
        name = "prompt" if path == "/v1/completions" else "prompt_token_ids"
        changes[name] = prefilled.prompt_token_ids
    return changes
