"""A whole mocker, to run as a command or several to a process.

async with Mocker(MockerConfig(events="tcp://127.0.0.1:0")) as mocker:
    print(mocker.url, mocker.events)
"""

import asyncio
import hmac
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Self

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvroute_common import wire
from kvroute_common.serving import listen
from kvroute_mocker.api import openai
from kvroute_mocker.api.messages import Messages
from kvroute_mocker.api.replies import json_response
from kvroute_mocker.api.responses import Responses
from kvroute_mocker.api.runner import Runner
from kvroute_mocker.api.scores import Scores
from kvroute_mocker.api.tokens import Tokens
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.dialects.base import Dialect
from kvroute_mocker.dialects.sglang import Sglang
from kvroute_mocker.dialects.trtllm import Trtllm
from kvroute_mocker.dialects.vllm import Vllm
from kvroute_mocker.driver import Driver, Sample
from kvroute_mocker.errors import ApiError
from kvroute_mocker.publisher import Publisher
from kvroute_router.prompts import PromptEncoder, load_encoder

DIALECTS: Mapping[wire.Engine, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "trtllm": Trtllm}
MAX_BODY_BYTES = 64 * 2**20
# As in the engines' web server, so that clients meet idle connections that close.
KEEPALIVE_SECONDS = 5.0
DRAIN_POLL_SECONDS = 0.05


class Stats(msgspec.Struct, frozen=True):
    """Summed over ranks. An engine with nothing left behind has zeros for the first three."""

    requests_in_flight: int
    used_blocks: int
    held_blocks: int
    cached_blocks: int
    finished_requests: int
    prompt_tokens: int
    cached_tokens: int
    preemptions: int


class Mocker:
    """Pass an `encoder` to share one tokenizer between mockers."""

    # Known after `start`. The ZMQ addresses are rank 0's.
    driver: Driver
    url: str
    port: int
    bootstrap_port: int
    events: str | None = None
    replay: str | None = None

    def __init__(self, config: MockerConfig, encoder: PromptEncoder | None = None) -> None:
        self.config = config
        self._encoder = encoder
        self._ready_at = 0.0
        self._draining = False
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Raises UserError for a tokenizer that cannot be loaded or an address that is taken."""
        config = self.config
        encoder = self._encoder or await asyncio.to_thread(
            load_encoder, config.tokenizer, config.chat_template
        )
        async with AsyncExitStack() as cleanup:
            publisher = None
            if config.events:
                publisher = Publisher(config, config.events)
                cleanup.push_async_callback(publisher.close)
                self.events, self.replay = publisher.events, publisher.replay
            self._dialect = dialect = DIALECTS[config.engine](config, publisher)
            self.driver = dialect.driver
            cleanup.callback(self.driver.close)
            cleanup.push_async_callback(dialect.channel.close)
            if config.side_channel_port is not None:
                await dialect.channel.listen(config.host, config.side_channel_port)
            self.bootstrap_port = dialect.channel.port
            http = web.AppRunner(
                self._application(Runner(dialect, encoder)),
                access_log=None,
                handler_cancellation=True,
                keepalive_timeout=KEEPALIVE_SECONDS,
                shutdown_timeout=0.01,
            )
            self._ready_at = time.monotonic() + config.startup_seconds
            self.port = await listen(http, config.host, config.port)
            cleanup.push_async_callback(http.cleanup)
            self._cleanup = cleanup.pop_all()
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self.port}"

    async def drain(self) -> None:
        """Does what the engine does on SIGTERM: only SGLang waits for its requests."""
        self._draining = True
        while self._dialect.drains_on_sigterm and self.driver.generations:
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """Cuts the requests in flight, as a crash would."""
        await self._cleanup.aclose()

    def reset_cache(self) -> bool:
        """False, with nothing changed, while any request holds blocks."""
        return self.driver.reset_cache()

    def take_samples(self) -> list[Sample]:
        """The hits and TTFT of the sequences whose first token came since the last call."""
        samples = list(self.driver.samples)
        self.driver.samples.clear()
        return samples

    def stats(self) -> Stats:
        ranks = self.driver.engine.ranks
        loads = [scheduler.load() for scheduler in ranks]
        offered = {offer.generation for offer in self._dialect.channel.offers.values()}
        return Stats(
            requests_in_flight=len(self.driver.generations | offered),
            used_blocks=sum(scheduler.cache.used_blocks for scheduler in ranks),
            held_blocks=sum(scheduler.held_blocks for scheduler in ranks),
            cached_blocks=sum(len(scheduler.cache.copies) for scheduler in ranks),
            finished_requests=sum(totals.finish_reasons.total() for totals in self.driver.totals),
            prompt_tokens=sum(load.prefix_query_tokens or 0 for load in loads),
            cached_tokens=sum(load.prefix_hit_tokens or 0 for load in loads),
            preemptions=sum(load.preemptions or 0 for load in loads),
        )

    def _application(self, runner: Runner) -> web.Application:
        async def healthy(http: web.Request) -> web.Response:
            return web.Response(status=503 if self._draining else 200)

        async def stats(http: web.Request) -> web.Response:
            return json_response(self.stats())

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        application = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                *(web.get(path, healthy) for path in self._dialect.health_paths),
                web.get("/mocker/stats", stats),
                *self._dialect.routes(),
                *openai.routes(runner),
                *Responses(runner).routes(),
                *Messages(runner).routes(),
                *Tokens(runner).routes(),
                *Scores(runner).routes(),
            ]
        )
        return application

    async def _guard(self, http: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_authorized(http):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            if time.monotonic() < self._ready_at:
                raise ApiError(503, "The model is still loading.")
            if self._draining and http.method == "POST":
                raise ApiError(503, "The engine is shutting down.")
            return await handler(http)
        except ApiError as error:
            return json_response(self._dialect.error_body(error), error.status)
        except web.HTTPClientError as error:
            return json_response({"detail": error.reason}, error.status)

    def _is_authorized(self, http: web.Request) -> bool:
        key = self.config.api_key
        if not key or not self._dialect.needs_key(http.path):
            return True
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(
            given.encode(errors="replace"), key.encode(errors="replace")
        )
