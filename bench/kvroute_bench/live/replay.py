"""Sends each request when the trace says, whether or not earlier ones have been answered."""

import asyncio
import secrets
import time
from collections.abc import Callable

import aiohttp
import msgspec
from yarl import URL

from kvroute_bench.live.bodies import BodyWriter, PromptForm
from kvroute_bench.live.stream import RequestFailed, StreamReader, error_text
from kvroute_bench.report import Summary, Tally
from kvroute_bench.traces import Trace
from kvroute_common.errors import UserError

# Past this, sending waits, and the wait shows in `send_lag_max_ms`.
MAX_IN_FLIGHT = 10_000
_DISCOVERY_TIMEOUT_S = 10
_MAX_ERROR_BYTES = 2**16


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


async def replay(
    trace: Trace,
    url: str,
    *,
    model: str | None = None,
    form: PromptForm = "text",
    api_key: str | None = None,
    ignore_eos: bool = True,
    prompt_seed: int | None = None,
    timeout_s: float = 600,
    on_done: Callable[[], None] = lambda: None,
) -> Summary:
    """`on_done` is called as each request ends. Without `prompt_seed`, every run's text is new."""
    base = _base_url(url)
    async with aiohttp.ClientSession(
        # vLLM closes a connection after 5 idle seconds, and a request that races that is lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        seed = secrets.randbits(64) if prompt_seed is None else prompt_seed
        model = await _find_model(session, base, model)
        writer = BodyWriter(model, form, trace.chunk_tokens, seed, ignore_eos)
        tally, slots = Tally(), asyncio.Semaphore(MAX_IN_FLIGHT)

        async def send(path: str, body: bytes) -> None:
            try:
                await _send(session, base + path, body, tally)
            except RequestFailed as error:
                tally.failed(str(error))
            except (aiohttp.ClientError, OSError) as error:
                tally.failed(_describe(error))
            slots.release()
            on_done()

        started_at, lag_s = time.perf_counter(), 0.0
        async with asyncio.TaskGroup() as tasks:
            for request in trace.requests:
                path, body = writer.write(request)
                due_at = started_at + request.arrival_s
                await asyncio.sleep(max(0, due_at - time.perf_counter()))
                await slots.acquire()
                lag_s = max(lag_s, time.perf_counter() - due_at)
                tasks.create_task(send(path, body))
    summary = tally.summary(time.perf_counter() - started_at)
    summary.send_lag_max_ms = round(1000 * lag_s, 1)
    return summary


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


async def _find_model(session: aiohttp.ClientSession, base: str, named: str | None) -> str:
    """Asks even when the model is named, so that a wrong address or key fails at once."""
    url = f"{base}/v1/models"
    try:
        async with asyncio.timeout(_DISCOVERY_TIMEOUT_S), session.get(url) as response:
            body = await response.read()
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise UserError(f"cannot reach {url}: {_describe(error)}") from error
    if response.status == 401:
        raise UserError(f"{url} answered HTTP 401: pass a valid --api-key")
    if named:
        return named
    try:
        return msgspec.json.decode(body, type=_ModelList).data[0].id
    except (msgspec.DecodeError, ValueError, IndexError):
        raise UserError(
            f"{url} lists no model (HTTP {response.status}): check --url, or pass --model"
        ) from None


async def _send(session: aiohttp.ClientSession, url: str, body: bytes, tally: Tally) -> None:
    sent_at = time.perf_counter()
    async with session.post(url, data=body, headers={"content-type": "application/json"}) as reply:
        if reply.status != 200:
            message = error_text(await reply.content.read(_MAX_ERROR_BYTES))
            raise RequestFailed(f"HTTP {reply.status}: {message}")
        if reply.content_type != "text/event-stream":
            raise RequestFailed(f"the answer is {reply.content_type!r}, not a stream")
        stream = StreamReader(tally.token_gap)
        async for data in reply.content.iter_any():
            stream.feed(data, time.perf_counter())
    tally.served(
        stream.first_token_at() - sent_at,
        stream.prompt_tokens,
        stream.cached_tokens,
        reply.headers.get("x-kvroute-worker"),
    )


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    return error_text(str(error).encode(errors="replace")) or type(error).__name__
