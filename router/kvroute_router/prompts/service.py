"""The async shell that gets a request's tokens without ever blocking the event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from kvroute_common.engine_keys import EngineKeys
from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.prompts import model_files, request
from kvroute_router.prompts.backlog import Backlog
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.comparison import Diagnosis, compare
from kvroute_router.prompts.encoder import PromptEncoder, load_encoder
from kvroute_router.prompts.model_files import HubUnreachableError, NoLocalTokenizerError
from kvroute_router.prompts.remote import EngineTokenizer
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.template import ChatTemplate

log = logging.getLogger(__name__)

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
        self._engines = EngineTokenizer(engine_urls, engine_api_key)
        self._encoder: PromptEncoder | None = None
        self._loader: asyncio.Task[None] | None = None
        self._backlog = Backlog()
        self._logged_reasons: set[str] = set()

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
                self._encoder = first.result()
        self._loader = asyncio.create_task(self._keep_loading(self._source, first))

    def use_model(self, source: str) -> None:
        """Loads the tokenizer of the first model reported, unless one was named."""
        if self._source is None and source:
            self._source, self.loading = source, True
            first = asyncio.create_task(_load_in_thread(source, self._chat_template))
            self._loader = asyncio.create_task(self._keep_loading(source, first))

    async def prompts(
        self,
        path: str,
        body: Json,
        raw: bytes,
        renderer: Renderer,
        authorization: str | None,
        priority: int = 0,
    ) -> list[Prompt]:
        """Raises PromptError if neither the router nor an engine can tell the tokens."""
        try:
            if self._encoder is None:
                if given := request.prompts_from_ids(path, body, renderer):
                    return given
            elif _is_light(body, len(raw)):
                return self._encoder.encode(path, body, renderer)
            else:
                work = partial(self._encoder.encode, path, body, renderer)
                return await self._backlog.run(work, len(raw), priority)
        except request.WRONG_SHAPE as error:
            raise request.invalid() from error
        except PromptError as error:
            if error.reason not in ("template", "unsupported"):
                raise
            if error.reason not in self._logged_reasons:
                self._logged_reasons.add(error.reason)
                log.warning("the engines will tokenize some requests: %s", error)
        return await self._engines.prompts(path, body, raw, renderer, authorization)

    async def text_ids(self, model: str | None, text: str) -> list[int]:
        """With no start token, whatever the engine would add to a prompt. Raises PromptError."""
        if self._encoder is None:
            tokens = await self._engines.text_tokens(model, text)
        else:
            tokens = await self._backlog.run(partial(self._encoder.encode_text, text), len(text))
        return memoryview(tokens).cast("I").tolist()

    async def diagnose(self, renderer: Renderer) -> Diagnosis:
        """Also switches to another reading of the model's files, if the engine agrees with it."""
        if self._encoder is None:
            return "unknown"
        comparison = await compare(self._encoder, self._engines, renderer)
        if comparison.encoder is not self._encoder:
            log.info("switched to the engine's way of reading the tokenizer's files")
            self._encoder = comparison.encoder
        return comparison.diagnosis

    async def close(self) -> None:
        if self._loader is not None:
            self._loader.cancel()
        self._backlog.close()
        await self._engines.close()

    async def _keep_loading(self, source: str, attempt: asyncio.Task[PromptEncoder]) -> None:
        pause_seconds = RETRY_SECONDS_MIN
        while True:
            try:
                self._encoder = await attempt
            except Exception as error:  # Whatever a model's files hold, requests must go on.
                if pause_seconds == RETRY_SECONDS_MIN:
                    log.warning("the engines will tokenize for this router: %s", error)
                if not isinstance(error, HubUnreachableError):
                    return
            else:
                state = "off" if self._encoder.cache.marker is None else "on"
                log.info("loaded the tokenizer %s; the token cache is %s", source, state)
                return
            finally:
                self.loading = False
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, RETRY_SECONDS_MAX)
            attempt = asyncio.create_task(_load_in_thread(source, self._chat_template))
