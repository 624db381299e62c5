"""TensorRT-LLM. Its source was read, and it has never been run."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from kvroute_common.engines import TRTLLM
from kvroute_router.base.errors import ApiError
from kvroute_router.engines.dialect import (
    NOT_STREAMED,
    Changes,
    Dialect,
    Edit,
    PrefillSide,
    read_handoff,
)
from kvroute_router.engines.trtllm import messages
from kvroute_router.engines.trtllm.chat import render
from kvroute_router.engines.vllm import responses
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.model_files import HARMONY_MODEL, ModelFiles
from kvroute_router.prompts.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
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
    continues_chats = False

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        if path == RESPONSES:
            # vLLM's rules stand in. Where they are wrong, the chain takes over.
            return responses.to_chat(body, template, self.release)
        return messages.to_chat(body) if path == MESSAGES else body

    def uses_template(self, path: str, files: ModelFiles) -> bool:
        return files.model_type != HARMONY_MODEL

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template)

    def ids_in_chat(self, body: Json) -> Any:
        return body.get("prompt_token_ids")

    def edit_request(
        self, path: str, body: Json, is_adapter: Mapping[str, bool], key_salt: str = ""
    ) -> Edit:
        edit = super().edit_request(path, body, is_adapter, key_salt)
        is_given = path in (CHAT, COMPLETIONS) and body.get("lora_request")
        if is_adapter.get(edit.model or "") and not is_given:
            cause = "it applies only a `lora_request`, on chat and completions"
            raise self.refusal("adapter", path, cause)
        return edit

    def salt_refusal(self, path: str, model_type: str) -> ApiError | None:
        if path != CHAT or model_type == HARMONY_MODEL:
            cause = "it takes a salt only for chats, and not for those of gpt-oss"
            return self.refusal("cache_salt", path, cause)
        return None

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
