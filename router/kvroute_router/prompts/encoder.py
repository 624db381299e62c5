"""Request bodies to prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from kvroute_common.hashing import pack_tokens
from kvroute_common.wire import Engine
from kvroute_router.prompts import builtin
from kvroute_router.prompts.prompt import Prompt, PromptError


class PromptEncoder:
    def __init__(self, tokenizer_json: str, template: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json).compile()
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        self._template = environment.from_string(template)
        self.vocab_size = self._tokenizer.get_vocab_size()

    def encode_text(self, text: str) -> bytes:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids_dlpack
        return np.from_dlpack(ids).astype("<u4").tobytes()

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def encode(self, path: str, body: dict[str, Any], engine: Engine) -> list[Prompt]:
        try:
            if "messages" in body:
                items = [
                    self._template.render(
                        messages=body["messages"],
                        tools=body.get("tools"),
                        template_arguments=body.get("chat_template_kwargs") or {},
                        add_generation_prompt=True,
                    )
                ]
            else:
                items = body["prompt" if "prompt" in body else "input"]
                if isinstance(items, str) or isinstance(items[0], int):
                    items = [items]
            packed = [self.encode_text(i) if isinstance(i, str) else pack_tokens(i) for i in items]
        except Exception as error:
            raise PromptError("invalid_request", "the request has no usable prompt") from error
        return [Prompt(tokens, len(tokens) // 4, True) for tokens in packed]


def load_encoder(tokenizer: str, chat_template: Path | None = None) -> PromptEncoder:
    return PromptEncoder(builtin.tokenizer_json(), builtin.chat_template())
