"""The side channel between a prefill mocker and a decode mocker, in place of a KV connector.

No KV moves. The decode side connects, names an offer and waits for one line: ready, or an error.
The connection is its lease: however it closes, the prefill side frees the blocks, and if it closes
early the decode side fails.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvroute_common.errors import UserError, system_cause
from kvroute_common.serving import until_one_ends
from kvroute_mocker.driver import Driver
from kvroute_mocker.errors import ApiError
from kvroute_mocker.generation import Generation

CONNECT_SECONDS = 5.0
MAX_LINE_BYTES = 4096
DONE = b"done\n"


class Source(msgspec.Struct, frozen=True):
    """Where a decode request's KV is."""

    host: str
    port: int
    key: str
    # The rank on which the decode side looks, if the protocol names one.
    rank: int | None = None


class _Ask(msgspec.Struct):
    key: str
    rank: int | None
    prompt_checksum: int


class _Reply(msgspec.Struct):
    error: str | None = None
    cached_tokens: int = 0


@dataclass
class Offer:
    generation: Generation
    joined: bool = field(default=False, init=False)
    fetched: bool = field(default=False, init=False)


def failed(cause: str) -> ApiError:
    return ApiError(500, f"KV transfer failed: {cause}.")


class SideChannel:
    """`rendezvous` lets the decode side come before the offer, as in SGLang."""

    def __init__(self, driver: Driver, timeout_seconds: float, rendezvous: bool) -> None:
        self.port = 0
        self.offers: dict[str, Offer] = {}
        self._driver = driver
        self._timeout_seconds = timeout_seconds
        self._rendezvous = rendezvous
        self._offered = asyncio.Event()
        self._server: asyncio.Server | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, port: int) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(self._serve(reader, writer))

        try:
            self._server = await asyncio.start_server(accept, host, port, limit=MAX_LINE_BYTES)
        except OSError as error:
            cause = system_cause(error) or error
            raise UserError(f"cannot listen on --bootstrap-port {port}: {cause}") from error
        except UnicodeError as error:
            raise UserError(f"--host {host} is not a host name") from error
        self.port = self._server.sockets[0].getsockname()[1]

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def offer(self, key: str, generation: Generation) -> Offer:
        """It stands until the generation is ended."""
        if key in self.offers:
            raise ApiError(400, f"Another request already uses the hand-off id {key}.")
        self.offers[key] = offer = Offer(generation)
        self._offered.set()
        self._offered.clear()
        self._spawn(self._withdraw_when_ended(key, generation))
        return offer

    def fetch(self, source: Source, generation: Generation) -> None:
        """Runs apart from the request, so that even an early abort frees the prefill side."""
        self._spawn(self._fetch(source, generation))

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _withdraw_when_ended(self, key: str, generation: Generation) -> None:
        await generation.until(lambda: generation.error is not None)
        del self.offers[key]

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        claimed: list[Offer] = []

        async def await_goodbye() -> None:
            if await reader.readline() == DONE and claimed:
                claimed[0].fetched = True

        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                ask = msgspec.json.decode(await reader.readline(), type=_Ask)
            await until_one_ends(self._feed(ask, claimed, writer), await_goodbye())
        except ApiError as error:
            writer.write(msgspec.json.encode(_Reply(error.message)) + b"\n")
        except (OSError, ValueError, msgspec.DecodeError):
            pass
        finally:
            writer.close()
            for offer in claimed:
                self._driver.end(offer.generation, failed("the decode worker went away"))

    async def _feed(self, ask: _Ask, claimed: list[Offer], writer: asyncio.StreamWriter) -> None:
        offer = await self._find(ask.key)
        generation = offer.generation
        claimed.append(offer)
        offer.joined = True
        generation.notify()
        if ask.prompt_checksum != generation.prompt_checksum:
            raise ApiError(500, "the two workers were given different prompts")
        if ask.rank not in (None, generation.choices[0].request.rank):
            raise ApiError(500, f"prefill rank {ask.rank} does not have the request")
        await generation.until(lambda: generation.finished)
        writer.write(msgspec.json.encode(_Reply(None, generation.cached_tokens)) + b"\n")
        await until_one_ends(generation.until(lambda: False), self._keep_renewing(generation))

    async def _keep_renewing(self, generation: Generation) -> None:
        while True:
            self._driver.renew_hold(generation)
            await asyncio.sleep(self._timeout_seconds / 3)

    async def _find(self, key: str) -> Offer:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                while self._rendezvous and key not in self.offers:
                    await self._offered.wait()
        except TimeoutError:
            raise ApiError(500, f"no prefill request came to room {key} in time") from None
        offer = self.offers.get(key)
        if offer is None or offer.joined or offer.generation.error:
            raise ApiError(500, "the blocks are unknown, expired or already fetched")
        return offer

    async def _fetch(self, source: Source, generation: Generation) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                reader, writer = await asyncio.open_connection(
                    source.host, source.port, limit=MAX_LINE_BYTES
                )
        except (OSError, ValueError, OverflowError):
            self._driver.end(generation, failed(f"cannot reach {source.host}:{source.port}"))
            return
        try:
            ask = _Ask(source.key, source.rank, generation.prompt_checksum)
            writer.write(msgspec.json.encode(ask) + b"\n")
            await until_one_ends(
                generation.until(lambda: all(choice.received for choice in generation.choices)),
                self._read_replies(reader, generation),
            )
            writer.write(DONE)
        except ApiError as error:
            self._driver.end(generation, error)
        except (OSError, ValueError, msgspec.DecodeError):
            self._driver.end(generation, failed("the prefill worker went away"))
        finally:
            writer.close()

    async def _read_replies(self, reader: asyncio.StreamReader, generation: Generation) -> None:
        while True:
            reply = msgspec.json.decode(await reader.readline(), type=_Reply)
            if reply.error:
                raise failed(reply.error.rstrip("."))
            generation.remote_cached_tokens = reply.cached_tokens
            self._driver.source_ready(generation)
