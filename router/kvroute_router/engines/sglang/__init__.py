"""SGLang."""

import secrets
from collections.abc import Mapping
from typing import Any

from kvroute_common.engines import SGLANG
from kvroute_router.base.bodies import REMOVE
from kvroute_router.base.errors import ApiError
from kvroute_router.engines import salts
from kvroute_router.engines.dialect import IGNORES_SALT, Changes, Dialect, Edit, PrefillSide
from kvroute_router.engines.sglang import messages, responses
from kvroute_router.engines.sglang.chat import FIRST_STABLE, render, template_arguments
from kvroute_router.prompts.chat import Json, Rendered
from kvroute_router.prompts.model_files import HARMONY_MODEL, ModelFiles
from kvroute_router.prompts.request import AUDIO, EMBEDDINGS, MESSAGES, POOLING, RESPONSES
from kvroute_router.prompts.template import ChatTemplate

_WITHOUT_ADAPTERS = {RESPONSES, *POOLING, *AUDIO} - {EMBEDDINGS}


class Sglang(Dialect):
    facts = SGLANG
    rebuilds_tokenizer = False

    def as_chat(self, path: str, body: Json, template: ChatTemplate | None) -> Json:
        if path == RESPONSES:
            return responses.to_chat(body, template, self.release)
        return messages.to_chat(body, template, self.release) if path == MESSAGES else body

    def render(self, chat: Json, template: ChatTemplate) -> Rendered:
        return render(chat, template, self.release)

    def uses_template(self, path: str, files: ModelFiles) -> bool:
        return path != RESPONSES or files.model_type != HARMONY_MODEL

    def for_tokenize_route(self, chat: Json) -> Json:
        """Its chat route ignores the last two."""
        arguments = {"chat_template_kwargs": template_arguments(chat, self.release)}
        return chat | arguments | {"add_generation_prompt": None, "add_special_tokens": None}

    def ids_in_chat(self, body: Json) -> Any:
        return body.get("input_ids")

    def adds_special_tokens(self, body: Json, is_chat: bool) -> bool:
        return not is_chat

    def edit_request(
        self, path: str, body: Json, is_adapter: Mapping[str, bool], key_salt: str = ""
    ) -> Edit:
        model, changes = self._name_adapter(path, body, is_adapter)
        own, keys = body.get("cache_salt"), body.get("extra_key")
        if not (key_salt or own or keys):
            return Edit(model, None, changes)
        # A batch may have a salt for each prompt, and is routed by its first.
        lists = [given for given in (own, keys) if isinstance(given, list) and given]
        if len({len(given) for given in lists}) > 1:
            raise ApiError(400, "invalid_field", "'cache_salt' and 'extra_key' differ in length.")
        count = len(lists[0]) if lists else 1
        each = [_salt(key_salt, _nth(own, n), _nth(keys, n)) for n in range(count)]
        if key_salt or keys:
            changes |= {"cache_salt": each if lists else each[0], "extra_key": REMOVE}
        return Edit(model, next(filter(None, each), None), changes)

    def _name_adapter(
        self, path: str, body: Json, is_adapter: Mapping[str, bool]
    ) -> tuple[str | None, Changes]:
        """It reads an adapter from "base:adapter" or `lora_path`, and ignores a bare name."""
        named, given = body.get("model") or None, _nth(body.get("lora_path"), 0)
        base, suffix = named, ""
        if named and named not in is_adapter:
            bases = (name for name in is_adapter if named.startswith(f"{name}:"))
            base = max(bases, key=len, default=named.partition(":")[0])
            suffix = named[len(base) + 1 :]
        adapter = suffix or given or (named if is_adapter.get(named or "") else None)
        if not adapter:
            return named, {}
        if path in _WITHOUT_ADAPTERS:
            raise self.refusal("adapter", path, "it would answer with the base model")
        is_known = isinstance(adapter, str) and is_adapter.get(adapter)
        model = adapter if is_known and (base is None or base in is_adapter) else named
        if suffix:
            return model, {}
        # The messages route has no `lora_path`, and a colon in a name is read as the base's end.
        if path == MESSAGES or (":" in (named or "") and is_adapter.get(named or "")):
            served = next((name for name, flag in is_adapter.items() if not flag), "base")
            return model, {"model": f"{served}:{adapter}"}
        return model, {} if given else {"lora_path": adapter}

    def salt_refusal(self, path: str, model_type: str) -> ApiError | None:
        if path in POOLING:
            return self.refusal("cache_salt", path, IGNORES_SALT)
        if path == MESSAGES and not (self.is_release_known and self.release >= FIRST_STABLE):
            cause = "releases before 1.0.1 ignore the salt, and this one is not known to be later"
            return self.refusal("cache_salt", path, cause)
        return None

    def may_split(self, path: str, body: Json) -> bool:
        return True

    def prefill_changes(self, path: str, request: bytes, side: PrefillSide) -> Changes:
        return {
            "bootstrap_host": f"[{side.host}]" if ":" in side.host else side.host,
            "bootstrap_port": side.bootstrap_port or self.facts.handoff_port,
            # Unless told otherwise, the decode worker looks for the rank `room % ranks`.
            "bootstrap_room": secrets.randbits(62) // side.ranks * side.ranks + side.rank,
            "disagg_prefill_dp_rank": side.rank if side.ranks > 1 else REMOVE,
        }


def _nth(given: Any, number: int) -> Any:
    """A field that may have a value for each prompt of a batch."""
    return (given[number] if given else None) if isinstance(given, list) else given


def _salt(key_salt: str, own: Any, extra_key: Any) -> str:
    """`extra_key` splits the cache too, but events do not show it. As part of the salt, they do."""
    salt, key = salts.checked(own, "cache_salt"), salts.checked(extra_key, "extra_key")
    return salts.combined(key_salt, salts.digest(salt, "extra_key", key) if key else salt)
