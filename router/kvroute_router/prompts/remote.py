"""Asks the engines for a request's tokens, when the router cannot work them out."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvroute_common.engine_keys import EngineKeys
from kvroute_common.hashing import media_token, pack_tokens
from kvroute_router.base.prompt import ChainedPrompt, Prompt, PromptError, Reason
from kvroute_router.prompts import chain, request
from kvroute_router.prompts.chat import Json, has_media
from kvroute_router.prompts.renderer import Renderer

# After these attempts, each on another engine, a request is matched by a chain.
ATTEMPT_SECONDS = 2.0
ATTEMPTS = 2
# An engine that failed is asked last for this long.
SHUN_SECONDS = 10.0
# vLLM's render routes are off by default. This is how often they are tried again.
RENDER_RETRY_SECONDS = 60.0
MAX_PENDING = 512
# Each text of a batch is a call of its own.
MAX_TEXTS = 32
MAX_REPLY_BYTES = 32 * 2**20

_Answer = TypeVar("_Answer")

_NO_SUCH_ROUTE = (403, 404, 405, 501)
_WITHOUT_TENSORS = {"mm_payload": "none"}
_CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
)


class _RefusedError(PromptError):
    def __init__(self, route: str, status: int) -> None:
        hint = ": it wants an API key" if status == 401 else ""
        reason: Reason = "invalid_request" if status in (400, 422) else "engine"
        super().__init__(reason, f"the engine answered {route} with {status}{hint}")
        self.status = status


def _tokenize_chat_body(chat: Json, renderer: Renderer) -> Json:
    chat = renderer.for_tokenize_route(chat)
    return {key: chat[key] for key in ("messages", *_CHAT_FIELDS) if chat.get(key) is not None}


class EngineTokenizer:
    """Spreads its calls over the engines in turn."""

    def __init__(
        self,
        urls: Callable[[], Sequence[str]],
        api_key: EngineKeys | str | None,
        attempt_seconds: float = ATTEMPT_SECONDS,
    ) -> None:
        self._urls = urls
        self._attempt_seconds = attempt_seconds
        self._keys = EngineKeys.of(api_key)
        self._session: aiohttp.ClientSession | None = None
        self._turn = 0
        self._pending = 0
        self._shunned_until: dict[str, float] = {}
        self._render_off_until: dict[str, float] = {}

    async def prompts(
        self, path: str, body: Json, raw: bytes, renderer: Renderer, authorization: str | None
    ) -> list[Prompt]:
        return await self._in_turn(
            lambda url: self._ask(url, path, body, raw, renderer, authorization)
        )

    async def rendered(
        self, path: str, body: Json, renderer: Renderer, authorization: str | None
    ) -> bytes:
        """From the route's own `/render`, which alone knows images and every kind of item."""
        if not self._may_render(path, renderer):
            raise PromptError("engine", "the engines' render routes are off")
        data = msgspec.json.encode(body | _WITHOUT_TENSORS)
        try:
            return await self._in_turn(
                lambda url: self._post(url, f"{path}/render", data, authorization)
            )
        except _RefusedError as error:
            if error.status in _NO_SUCH_ROUTE:
                self._render_off_until[path] = time.monotonic() + RENDER_RETRY_SECONDS
            raise

    async def text_tokens(self, model: str | None, text: str) -> bytes:
        asked = {"prompt": text, "add_special_tokens": False}
        return await self._in_turn(lambda url: self._tokenize(url, {"model": model}, asked, None))

    async def _in_turn(self, ask: Callable[[str], Awaitable[_Answer]]) -> _Answer:
        if self._pending >= MAX_PENDING:
            raise PromptError("overloaded", "too many requests wait for the engines to tokenize")
        failure = PromptError("no_tokenizer", "there is no tokenizer, and no engine to ask")
        self._pending += 1
        try:
            for url in self._next_urls():
                try:
                    async with asyncio.timeout(self._attempt_seconds):
                        return await ask(url)
                except _RefusedError as error:
                    if error.status < 500:
                        raise
                    failure = error
                except (aiohttp.ClientError, OSError) as error:
                    cause = type(error).__name__
                    failure = PromptError("engine", f"asking an engine for tokens failed: {cause}")
                self._shunned_until[url] = time.monotonic() + SHUN_SECONDS
        except request.WRONG_SHAPE as error:
            raise request.invalid() from error
        finally:
            self._pending -= 1
        raise failure

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _may_render(self, path: str, renderer: Renderer) -> bool:
        is_off = time.monotonic() < self._render_off_until.get(path, 0.0)
        return renderer.has_render_routes and not is_off

    def _next_urls(self) -> list[str]:
        now, urls = time.monotonic(), self._urls()
        self._shunned_until = {url: end for url, end in self._shunned_until.items() if end > now}
        urls = [url for url in urls if url not in self._shunned_until] or urls
        self._turn += 1
        return [urls[(self._turn + step) % len(urls)] for step in range(min(ATTEMPTS, len(urls)))]

    async def _ask(
        self,
        url: str,
        path: str,
        body: Json,
        raw: bytes,
        renderer: Renderer,
        authorization: str | None,
    ) -> list[Prompt]:
        if given := request.prompts_from_ids(path, body, renderer):
            return given
        is_chat = request.is_chat(path, body)
        can_render = is_chat and path != request.EMBEDDINGS and self._may_render(path, renderer)
        can_render = can_render and not body.get("previous_response_id")
        if can_render and _mentions_media(path, body, renderer):
            can_render, raw = renderer.names_media, msgspec.json.encode(body | _WITHOUT_TENSORS)
        render_refused = False
        if can_render:
            try:
                tokens = await self._post(url, f"{path}/render", raw, authorization)
                return [request.whole(tokens)]
            except _RefusedError as error:
                if error.status not in _NO_SUCH_ROUTE:
                    raise
                render_refused = True
        if is_chat:
            prompts = [await self._tokenize_chat(url, path, body, renderer, authorization)]
        else:
            prompts = await self._tokenize_texts(url, path, body, renderer, authorization)
        # Only now is it known that the route was at fault, and not the request.
        if render_refused:
            self._render_off_until[path] = time.monotonic() + RENDER_RETRY_SECONDS
        return [request.for_route(prompt, path, body) for prompt in prompts]

    async def _tokenize_chat(
        self, url: str, path: str, body: Json, renderer: Renderer, authorization: str | None
    ) -> Prompt:
        chat = renderer.as_chat(path, body, None)
        leading = list(takewhile(lambda message: not has_media(message), chat["messages"]))
        if len(leading) == len(chat["messages"]):
            tokens = await self._tokenize(
                url, body, _tokenize_chat_body(chat, renderer), authorization
            )
            return renderer.truncate(request.whole(tokens), chat)
        # This route does not name media, so the chain takes over at the first.
        rest = chain.stand_ins(chat["messages"][len(leading) :])
        if not leading:
            return ChainedPrompt.of(b"", chain.stand_ins(chat.get("tools")) + rest)
        asked = _tokenize_chat_body(chat | {"messages": leading}, renderer)
        asked |= {"add_generation_prompt": False, "continue_final_message": False}
        return ChainedPrompt.of(await self._tokenize(url, body, asked, authorization), rest)

    async def _tokenize_texts(
        self, url: str, path: str, body: Json, renderer: Renderer, authorization: str | None
    ) -> list[Prompt]:
        texts = request.batch(path, body)
        if len(texts) > MAX_TEXTS:
            raise PromptError("unsupported", "the batch is too large to ask an engine about")
        prompts = []
        for text in texts:
            asked = {"prompt": text, "add_special_tokens": body.get("add_special_tokens", True)}
            tokens = await self._tokenize(url, body, asked, authorization)
            prompts.append(renderer.truncate(request.whole(tokens), body))
        return prompts

    async def _tokenize(
        self, url: str, body: Json, asked: Json, authorization: str | None
    ) -> bytes:
        model = {"model": body["model"]} if body.get("model") else {}
        return await self._post(url, "/tokenize", msgspec.json.encode(model | asked), authorization)

    async def _post(self, url: str, route: str, data: bytes, authorization: str | None) -> bytes:
        if self._session is None:
            # vLLM closes a connection after 5 idle seconds.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
            self._session = aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar()
            )
        headers = {"Content-Type": "application/json"}
        if authorization:
            headers["Authorization"] = authorization
        async with await self._keys.request(
            self._session,
            "POST",
            url.rstrip("/") + route,
            headers,
            data=data,
            allow_redirects=False,
        ) as response:
            if response.status != 200:
                raise _RefusedError(route, response.status)
            reply = bytearray()
            async for chunk in response.content.iter_any():
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    raise PromptError("engine", f"the engine's answer to {route} is too large")
        return _reply_tokens(reply, route)


def _mentions_media(path: str, body: Json, renderer: Renderer) -> bool:
    try:
        chat = renderer.as_chat(path, body, None)
        return any(map(chain.is_attachment, chain.mark_gaps(chat["messages"])[1]))
    except request.WRONG_SHAPE:
        # The engine may know a shape that we do not.
        return False


def _reply_tokens(reply: bytearray, route: str) -> bytes:
    try:
        fields: Any = msgspec.json.decode(reply)
        ids = fields["tokens" if route == "/tokenize" else "token_ids"]
        media = fields.get("features") or {"mm_hashes": {}}
        for modality, names in media["mm_hashes"].items():
            for name, place in zip(names, media["mm_placeholders"][modality], strict=True):
                ids[place["offset"]] = media_token(name)
        return pack_tokens(ids)
    except (*request.WRONG_SHAPE, msgspec.DecodeError) as error:
        raise PromptError("engine", f"the engine's answer to {route} has no token ids") from error
