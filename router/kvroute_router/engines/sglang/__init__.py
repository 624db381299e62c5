"""SGLang."""

import secrets
from collections.abc import Mapping
from typing import Any

from kvroute_common.engines import SGLANG
from kvroute_router.base.bodies import REMOVE
from kvroute_router.engines.dialect import Changes, Dialect, Edit, PrefillSide
from kvroute_router.engines.sglang.chat import render
from kvroute_router.engines.vllm import Vllm
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.request import CHAT, COMPLETIONS
from kvroute_router.prompts.template import ChatTemplate


class Sglang(Dialect):
    facts = SGLANG

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        return Vllm().as_chat(path, body, template)

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template)

    def ids_in_chat(self, body: Json) -> Any:
        return body.get("input_ids")

    def adds_special_tokens(self, body: Json, is_chat: bool) -> bool:
        return not is_chat

    def edit_request(self, path: str, body: Json, is_adapter: Mapping[str, bool]) -> Edit:
        """It reads an adapter from "base:adapter" or `lora_path`, and ignores a bare name."""
        named = body.get("model") or None
        base, _, suffix = (named or "").partition(":")
        given = body.get("lora_path")
        # A batch may name an adapter for each prompt, and is routed by its first.
        first = given[0] if isinstance(given, list) and given else given
        for model, name in ((base, suffix), (named, first)):
            if isinstance(name, str) and is_adapter.get(name):
                return Edit(name if model is None or model in is_adapter else model, {})
        return Edit(named, {"lora_path": named} if named and is_adapter.get(named) else {})

    def may_split(self, path: str, body: Json) -> bool:
        return path in (CHAT, COMPLETIONS)

    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        return {
            "bootstrap_host": f"[{side.host}]" if ":" in side.host else side.host,
            "bootstrap_port": side.bootstrap_port or self.facts.handoff_port,
            # Unless told otherwise, the decode worker looks for the rank `room % ranks`.
            "bootstrap_room": secrets.randbits(62) // side.ranks * side.ranks + side.rank,
            "disagg_prefill_dp_rank": side.rank if side.ranks > 1 else REMOVE,
        }
