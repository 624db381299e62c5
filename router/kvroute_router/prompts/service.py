"""The async shell that gets a request's tokens without ever blocking the event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.base.prompt import Diagnosis, Prompt, PromptError
from kvroute_router.prompts import model_files, request
from kvroute_router.prompts.backlog import Backlog
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.comparison import compare
from kvroute_router.prompts.encoder import PromptEncoder, load_encoder
from kvroute_router.prompts.model_files import HubUnreachableError, NoLocalTokenizerError
from kvroute_router.prompts.remote import EngineTokenizer
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.template import ChatTemplate

log = logging.getLogger(__name__)
_T = TypeVar("_T")

# Work up to these sizes takes a few milliseconds at worst, and usually less than handing it to a
# thread would. Templates are slow over tools and over many messages.
INLINE_BYTES = 64 * 1024
INLINE_BYTES_WITH_TOOLS = 16 * 1024
INLINE_ITEMS = 64
# How long `start` waits for the hub before it lets the download go on in the background.
HUB_WAIT_SECONDS = 20.0
RETRY_SECONDS_MIN = 2.0
RETRY_SECONDS_MAX = 120.0


def _is_light(body: Json, size_bytes: int) -> bool:
    if size_bytes > (INLINE_BYTES_WITH_TOOLS if body.get("tools") else INLINE_BYTES):
        return False
    items = body.get("messages") or body.get("prompt") or body.get("input")
    return not isinstance(items, list) or len(items) <= INLINE_ITEMS or type(items[0]) is int


async def _load_in_thread(source: str, chat_template: Path | None) -> PromptEncoder:
    """In a daemon thread, so that a download which hangs cannot keep the process alive."""
    loaded: Future[PromptEncoder] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loaded.set_result(load_encoder(source, chat_template))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
    return await asyncio.wrap_future(loaded)


class PromptService:
    def __init__(
        self,
        tokenizer: str | None,
        chat_template: Path | None,
        engine_urls: Callable[[], Sequence[str]],
        engine_api_key: EngineKeys | str | None,
    ) -> None:
        # True during the first attempt to load the tokenizer.
        self.loading = False
        self._source = tokenizer
        self._chat_template = chat_template
        self.engines = EngineTokenizer(engine_urls, engine_api_key)
        self.encoder: PromptEncoder | None = None
        self._loader: asyncio.Task[None] | None = None
        self._backlog = Backlog()

    @property
    def model_type(self) -> str:
        """As in the model's config.json, once that is loaded."""
        return self.encoder.files.model_type if self.encoder else ""

    async def start(self) -> None:
        """Raises UserError for a tokenizer or template that trying again would not mend."""
        if self._chat_template is not None:
            text = model_files.read_template(self._chat_template)
            ChatTemplate(text, {})
            if text.startswith(model_files.BOM):
                log.warning("the chat template has a byte order mark, which vLLM puts in prompts")
        if self._source is None:
            return
        self.loading = True
        first = asyncio.create_task(_load_in_thread(self._source, self._chat_template))
        patience = HUB_WAIT_SECONDS if model_files.is_hub_id(self._source) else None
        await asyncio.wait([first], timeout=patience)
        if first.done():
            self.loading = False
            with contextlib.suppress(HubUnreachableError, NoLocalTokenizerError):
                self.encoder = first.result()
        self._loader = asyncio.create_task(self._keep_loading(self._source, first))

    def use_model(self, source: str) -> None:
        """Loads the tokenizer of the first model reported, unless one was named."""
        if self._source is None and source:
            self._source, self.loading = source, True
            first = asyncio.create_task(_load_in_thread(source, self._chat_template))
            self._loader = asyncio.create_task(self._keep_loading(source, first))

    async def encode(
        self, path: str, body: Json, size_bytes: int, renderer: Renderer, priority: int = 0
    ) -> list[Prompt]:
        """By our own tokenizer. Raises PromptError."""
        try:
            if self.encoder is not None:
                work = partial(self.encoder.encode, path, body, renderer)
                return await self.run(work, body, size_bytes, priority)
            if given := request.prompts_from_ids(path, body, renderer):
                return given
        except request.WRONG_SHAPE as error:
            raise request.invalid() from error
        raise PromptError("no_tokenizer", "the router has no tokenizer")

    async def run(self, work: Callable[[], _T], body: Json, size_bytes: int, priority: int) -> _T:
        """Off the event loop, unless the body that it works on is light."""
        if _is_light(body, size_bytes):
            return work()
        return await self._backlog.run(work, size_bytes, priority)

    async def text_ids(self, model: str | None, text: str) -> list[int]:
        """With no start token, whatever the engine would add to a prompt. Raises PromptError."""
        if self.encoder is None:
            tokens = await self.engines.text_tokens(model, text)
        else:
            tokens = await self._backlog.run(partial(self.encoder.encode_text, text), len(text))
        return memoryview(tokens).cast("I").tolist()

    async def diagnose(self, renderer: Renderer) -> Diagnosis:
        """Also switches to another reading of the model's files, if the engine agrees with it."""
        if self.encoder is None:
            return "unknown"
        comparison = await compare(self.encoder, self.engines, renderer)
        if comparison.encoder is not self.encoder:
            log.info("switched to the engine's way of reading the tokenizer's files")
            self.encoder = comparison.encoder
        return comparison.diagnosis

    async def close(self) -> None:
        if self._loader is not None:
            self._loader.cancel()
        self._backlog.close()
        await self.engines.close()

    async def _keep_loading(self, source: str, attempt: asyncio.Task[PromptEncoder]) -> None:
        pause_seconds = RETRY_SECONDS_MIN
        while True:
            try:
                self.encoder = await attempt
            except Exception as error:  # Whatever a model's files hold, requests must go on.
                if pause_seconds == RETRY_SECONDS_MIN:
                    log.warning("the engines will tokenize for this router: %s", error)
                if not isinstance(error, HubUnreachableError):
                    return
            else:
                state = "off" if self.encoder.cache.marker is None else "on"
                log.info("loaded the tokenizer %s; the token cache is %s", source, state)
                return
            finally:
                self.loading = False
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, RETRY_SECONDS_MAX)
            attempt = asyncio.create_task(_load_in_thread(source, self._chat_template))
