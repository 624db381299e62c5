"""An OpenAI endpoint: finding its model, and streaming one answer from it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from kvroute_bench.live.stream import RequestFailed, StreamReader, error_text
from kvroute_bench.traces.users import RETRY_S
from kvroute_common.errors import UserError

_DISCOVERY_TIMEOUT_S = 10
_MAX_ERROR_BYTES = 2**16
# Any other client error would only happen again.
_RETRIED_CLIENT_ERRORS = (408, 409, 429)


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[Model]


class Endpoint(NamedTuple):
    session: aiohttp.ClientSession
    base: str
    model: Model

    async def stream(self, path: str, body: bytes, reader: StreamReader) -> str | None:
        """Returns the worker that a router says it chose. Raises RequestFailed."""
        headers = {"content-type": "application/json"}
        try:
            async with self.session.post(self.base + path, data=body, headers=headers) as reply:
                if reply.status != 200:
                    message = error_text(await reply.content.read(_MAX_ERROR_BYTES))
                    raise RequestFailed(f"HTTP {reply.status}: {message}", _retry_after_s(reply))
                if reply.content_type != "text/event-stream":
                    raise RequestFailed(f"the answer is {reply.content_type!r}, not a stream")
                async for data in reply.content.iter_any():
                    reader.feed(data, time.perf_counter())
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed(_describe(error), RETRY_S) from error
        return reply.headers.get("x-kvroute-worker")


@asynccontextmanager
async def connect(
    url: str, model: str | None, api_key: str | None, timeout_s: float
) -> AsyncIterator[Endpoint]:
    base = _base_url(url)
    async with aiohttp.ClientSession(
        # vLLM closes a connection after 5 idle seconds, and a request that races that is lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        yield Endpoint(session, base, await _find_model(session, base, model))


def _base_url(url: str) -> str:
    """Takes a server's address with or without the scheme, /v1 or a whole route."""
    try:
        parsed = URL(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise UserError(f"--url is not a URL: {error}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError("--url must look like http://HOST:PORT")
    if parsed.user or parsed.password:
        raise UserError("--url cannot hold credentials: pass --api-key")
    base = str(parsed.with_query(None).with_fragment(None))
    for suffix in ("/", "/completions", "/chat", "/v1"):
        base = base.removesuffix(suffix)
    return base


async def _find_model(session: aiohttp.ClientSession, base: str, named: str | None) -> Model:
    """Asks even when the model is named, so that a wrong address or key fails at once."""
    url = f"{base}/v1/models"
    try:
        async with asyncio.timeout(_DISCOVERY_TIMEOUT_S), session.get(url) as response:
            body = await response.read()
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise UserError(f"cannot reach {url}: {_describe(error)}") from error
    if response.status == 401:
        raise UserError(f"{url} answered HTTP 401: pass a valid --api-key")
    try:
        listed = msgspec.json.decode(body, type=_ModelList).data
    except (msgspec.DecodeError, ValueError):
        listed = []
    if named:
        return next((model for model in listed if model.id == named), Model(named))
    if not listed:
        raise UserError(
            f"{url} lists no model (HTTP {response.status}): check --url, or pass --model"
        )
    return listed[0]


def _retry_after_s(reply: aiohttp.ClientResponse) -> float | None:
    if reply.status < 500 and reply.status not in _RETRIED_CLIENT_ERRORS:
        return None
    try:
        return max(RETRY_S, float(reply.headers.get("retry-after", 0)))
    except ValueError:
        return RETRY_S


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    return error_text(str(error).encode(errors="replace")) or type(error).__name__
