"""vLLM."""

from typing import Any

import msgspec

from kvroute_common.engines import VLLM
from kvroute_common.hashing import TOKEN_BYTES
from kvroute_router.base.bodies import REMOVE
from kvroute_router.base.prompt import Prompt
from kvroute_router.engines.dialect import NOT_STREAMED, Changes, Dialect, PrefillSide, read_handoff
from kvroute_router.engines.vllm import messages, responses
from kvroute_router.engines.vllm.chat import render, template_arguments
from kvroute_router.prompts.chat import Json, Rendered, has_media
from kvroute_router.prompts.model_files import ModelFiles
from kvroute_router.prompts.request import MESSAGES, RESPONSES
from kvroute_router.prompts.template import ChatTemplate


class _Transfer(msgspec.Struct):
    """What a hand-off reads of a request, and of the prefill worker's reply."""

    kv_transfer_params: dict[str, msgspec.Raw] | None = None
    max_completion_tokens: msgspec.Raw = msgspec.Raw()


class Vllm(Dialect):
    facts = VLLM
    converts_exactly = has_render_routes = True

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        if path == RESPONSES:
            return responses.to_chat(body)
        return messages.to_chat(body, template) if path == MESSAGES else body

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template)

    def ids_in_chat(self, body: Json) -> Any:
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if not ids or body.get("echo") or any(map(has_media, body.get("messages") or ())):
            return None
        return ids

    def uses_template(self, files: ModelFiles) -> bool:
        return not files.vllm_ignores_template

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

    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        client = msgspec.json.decode(request, type=_Transfer)
        transfer = {"do_remote_decode": True, "do_remote_prefill": False}
        return {
            "kv_transfer_params": {**(client.kv_transfer_params or {}), **transfer},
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
