"""The async shell around the encoder."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from kvroute_common.wire import Engine
from kvroute_router.prompts.encoder import PromptEncoder, load_encoder
from kvroute_router.prompts.prompt import Prompt, PromptError

Diagnosis = Literal["tokenizer", "template", "agree", "unknown"]


class PromptService:
    def __init__(
        self,
        tokenizer: str | None,
        chat_template: Path | None,
        engine_urls: Callable[[], Sequence[str]],
        engine_api_key: str | None,
    ) -> None:
        self._source = tokenizer
        self._chat_template = chat_template
        self._encoder: PromptEncoder | None = None
        self.loading = False

    async def start(self) -> None:
        self._encoder = await asyncio.to_thread(load_encoder, "builtin", self._chat_template)

    def use_model(self, source: str) -> None:
        self._source = self._source or source

    async def prompts(
        self, path: str, body: dict[str, Any], raw: bytes, engine: Engine, authorization: str | None
    ) -> list[Prompt]:
        if self._encoder is None:
            raise PromptError("no_tokenizer", "no tokenizer is loaded")
        return self._encoder.encode(path, body, engine)

    async def diagnose(self, engine: Engine) -> Diagnosis:
        return "unknown"

    async def close(self) -> None:
        self._encoder = None
