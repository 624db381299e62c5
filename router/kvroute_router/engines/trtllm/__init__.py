"""TensorRT-LLM. Its source was read, and it has never been run."""

import secrets
from typing import Any

import msgspec

from kvroute_common.engines import TRTLLM
from kvroute_router.engines.dialect import NOT_STREAMED, Changes, Dialect, PrefillSide, read_handoff
from kvroute_router.engines.trtllm.chat import render
from kvroute_router.engines.vllm import Vllm
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.request import COMPLETIONS
from kvroute_router.prompts.template import ChatTemplate


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    disaggregated_params: dict[str, Any] | None = None


class _PrefillReply(msgspec.Struct):
    choices: tuple[_Choice]
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")
    usage: Any = None


class Trtllm(Dialect):
    facts = TRTLLM

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        return Vllm().as_chat(path, body, template)

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template)

    def ids_in_chat(self, body: Json) -> Any:
        return body.get("prompt_token_ids")

    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        # Above the ids that an engine gives its own requests.
        request_id = secrets.randbits(62) | 1 << 62
        transfer = {"request_type": "context_only", "disagg_request_id": request_id}
        return {"disaggregated_params": transfer, **NOT_STREAMED}

    def decode_changes(self, path: str, request: bytes, reply: bytes) -> Changes:
        prefilled = read_handoff(reply, _PrefillReply)
        (choice,) = prefilled.choices
        # Nothing is handed over when the first token ended the output.
        has_more = choice.finish_reason in ("length", "not_finished")
        if not has_more or not choice.disaggregated_params:
            return {}
        transfer = {**choice.disaggregated_params, "request_type": "generation_only"}
        # Builds that know this field list it in their reply, and the others reject it.
        if "ctx_usage" in transfer:
            transfer["ctx_usage"] = prefilled.usage
        changes: Changes = {"disaggregated_params": transfer}
        if prefilled.prompt_token_ids != msgspec.Raw(b"null"):
            name = "prompt" if path == COMPLETIONS else "prompt_token_ids"
            changes[name] = prefilled.prompt_token_ids
        return changes
