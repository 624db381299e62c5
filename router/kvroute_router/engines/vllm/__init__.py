"""vLLM."""

from collections.abc import Mapping
from typing import Any

import msgspec

from kvroute_common.engines import VLLM
from kvroute_common.hashing import TOKEN_BYTES
from kvroute_router.base.bodies import REMOVE
from kvroute_router.base.errors import ApiError
from kvroute_router.base.prompt import Prompt
from kvroute_router.engines.dialect import (
    IGNORES_SALT,
    NOT_STREAMED,
    Changes,
    Dialect,
    Edit,
    PrefillSide,
    read_handoff,
)
from kvroute_router.engines.vllm import media_ids, messages, responses
from kvroute_router.engines.vllm.chat import render, template_arguments
from kvroute_router.prompts.chat import Json, Rendered, has_media
from kvroute_router.prompts.model_files import HARMONY_MODEL, ModelFiles
from kvroute_router.prompts.request import COHERE_EMBED, MESSAGES, RESPONSES, items_field
from kvroute_router.prompts.template import ChatTemplate


class _Transfer(msgspec.Struct):
    """What a hand-off reads of a request, and of the prefill worker's reply."""

    kv_transfer_params: dict[str, msgspec.Raw] | None = None
    max_completion_tokens: msgspec.Raw = msgspec.Raw()
    thinking: Any = None


class Vllm(Dialect):
    facts = VLLM
    has_render_routes = True

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        if path == RESPONSES:
            return responses.to_chat(body, template, self.release)
        return messages.to_chat(body, template, self.release) if path == MESSAGES else body

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template)

    def ids_in_chat(self, body: Json) -> Any:
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if not ids or body.get("echo") or any(map(has_media, body.get("messages") or ())):
            return None
        return ids

    def uses_template(self, path: str, files: ModelFiles) -> bool:
        return not files.vllm_ignores_template and files.model_type != HARMONY_MODEL

    def truncate(self, prompt: Prompt, body: Json) -> Prompt:
        """It keeps a prompt's end unless told otherwise, which shifts every block."""
        limit = body.get("truncate_prompt_tokens")
        if limit is None or prompt.length <= limit:
            return prompt
        if limit < 0:
            # To the model's own limit, which few prompts reach.
            return prompt._replace(exact=False)
        if body.get("truncation_side") == "right":
            return Prompt(prompt.tokens[: limit * TOKEN_BYTES], limit, prompt.exact)
        return Prompt(prompt.tokens[(prompt.length - limit) * TOKEN_BYTES :], limit, prompt.exact)

    def for_tokenize_route(self, chat: Json) -> Json:
        renamed = [
            {"reasoning": m["reasoning_content"]} | m if m.get("reasoning_content") else m
            for m in chat["messages"]
        ]
        return chat | {"chat_template_kwargs": template_arguments(chat), "messages": renamed}

    def edit_request(
        self, path: str, body: Json, is_adapter: Mapping[str, bool], key_salt: str = ""
    ) -> Edit:
        edit, field = super().edit_request(path, body, is_adapter, key_salt), items_field(path)
        if field != "prompt" and (items := media_ids.without_ids(body.get(field))):
            edit.changes[field] = items
        return edit

    def salt_refusal(self, path: str, model_type: str) -> ApiError | None:
        return self.refusal("cache_salt", path, IGNORES_SALT) if path == COHERE_EMBED else None

    def follows_rank(self, path: str) -> bool:
        return path != RESPONSES or self.release >= (0, 33)

    def may_split(self, path: str, body: Json) -> bool:
        if path == RESPONSES:
            # Only the decode worker has the history, and a background request answers at once.
            return not body.get("previous_response_id") and not body.get("background")
        return path == MESSAGES or super().may_split(path, body)

    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        client = msgspec.json.decode(request, type=_Transfer)
        transfer = {"do_remote_decode": True, "do_remote_prefill": False}
        changes: Changes = {"kv_transfer_params": {**(client.kv_transfer_params or {}), **transfer}}
        if path == RESPONSES:
            return changes | NOT_STREAMED | {"max_output_tokens": 1, "store": False}
        # A budget for thinking must be below the limit, and does not show in the prompt.
        thinking = client.thinking if path == MESSAGES else None
        if isinstance(thinking, dict) and thinking.get("type") == "enabled":
            changes["thinking"] = REMOVE
        return changes | {
            **NOT_STREAMED,
            "max_tokens": 1,
            "max_completion_tokens": 1 if client.max_completion_tokens else REMOVE,
            "min_tokens": REMOVE,
        }

    def decode_changes(self, path: str, request: bytes, reply: bytes) -> Changes:
        if not (transfer := read_handoff(reply, _Transfer).kv_transfer_params):
            return {}
        client = msgspec.json.decode(request, type=_Transfer)
        return {"kv_transfer_params": {**(client.kv_transfer_params or {}), **transfer}}
