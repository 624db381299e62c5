"""The bus over core NATS.

Each connection is a new client with the library's own reconnection switched off. That one buffers
stale messages, and gives up for good on some errors from the server; this one never does.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from nats import errors
from nats.aio.client import Client, RawCredentials
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from kvroute_common.bus import BusError, MessageHandler, RequestHandler
from kvroute_common.bus.settings import Security, Server, read_credentials

log = logging.getLogger(__name__)

CONNECT_SECONDS = 2
RETRY_SECONDS = 0.25
PING_SECONDS = 1
MAX_MISSED_PINGS = 3
# A process that stood still this long, and then lost its connection, was cut off for being slow.
STALL_SECONDS = 1.0
TURN_SECONDS = 0.002
MAX_TURN_SECONDS = 0.25
DEFAULT_MAX_PAYLOAD = 2**20
# Beyond these, `publish` raises and arriving messages are dropped and counted.
MAX_UNSENT_BYTES = 16 * 2**20
MAX_UNREAD_BYTES = 64 * 2**20
MAX_UNREAD_MESSAGES = 2**18

_Callback = Callable[[Msg], Awaitable[None]]


@dataclass(eq=False)
class _Wanted:
    """A subscription, which is made again on every connection."""

    subject: str
    handler: object
    callback: _Callback
    made: Subscription | None = None


class _Client(Client):
    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """Drops what is unsent. The library would wait for a dead peer to take it."""
        self._pending, self._pending_data_size = [], 0
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()
        await super()._close(status, do_cbs)


class NatsBus:
    def __init__(self, servers: Sequence[Server], security: Security | None = None) -> None:
        self.dropped_messages = 0
        self.max_payload = DEFAULT_MAX_PAYLOAD
        self._servers = random.sample(servers, len(servers))
        self._security = security or Security()
        self._subscriptions: list[_Wanted] = []
        self._client: Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._closing = False
        self._turn_ends_at = 0.0
        self._last_error: Exception | None = None
        self._logged_failures: dict[str, str] = {}

    @property
    def connected(self) -> bool:
        return self._client is not None and self._client.is_connected

    async def start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._stay_connected())

    async def subscribe(self, subject: str, handler: MessageHandler) -> None:
        async def deliver(message: Msg) -> None:
            try:
                handler(message.data)
            except Exception:
                log.exception("a handler of %s failed", subject)
            if time.monotonic() > self._turn_ends_at:
                await self._take_turns()

        await self._add_subscription(_Wanted(subject, handler, deliver))

    async def unsubscribe(self, subject: str, handler: MessageHandler) -> None:
        for wanted in [
            w for w in self._subscriptions if (w.subject, w.handler) == (subject, handler)
        ]:
            self._subscriptions.remove(wanted)
            if wanted.made is not None:
                # If its connection has died, so has it.
                with contextlib.suppress(errors.Error, OSError):
                    await wanted.made.unsubscribe()

    async def serve(self, subject: str, handler: RequestHandler) -> None:
        async def answer(message: Msg) -> None:
            try:
                if message.reply:
                    await self.publish(message.reply, handler(message.data))
            except BusError as error:
                log.debug("a reply on %s was not sent: %s", subject, error)
            except Exception:
                log.exception("a handler of %s failed", subject)

        await self._add_subscription(_Wanted(subject, handler, answer))

    async def publish(self, subject: str, payload: bytes) -> None:
        try:
            await self._writable_client().publish(subject, payload)
        except (errors.Error, OSError) as error:
            raise BusError(str(error)) from error

    async def request(self, subject: str, payload: bytes, timeout_seconds: float) -> bytes:
        try:
            return (await self._writable_client().request(subject, payload, timeout_seconds)).data
        except (errors.Error, OSError) as error:
            raise BusError(str(error)) from error

    async def close(self) -> None:
        """Gives what was published a moment to reach the server."""
        self._closing = True
        await asyncio.sleep(0)
        if self._client is not None:
            with contextlib.suppress(errors.Error, OSError, RuntimeError):
                await self._client.flush(PING_SECONDS)
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _take_turns(self) -> None:
        """The library hands over a whole backlog without once letting the event loop run.

        A turn may last as long as the other work just did, or a busy process would never catch up.
        """
        paused_at = time.monotonic()
        await asyncio.sleep(0)
        now = time.monotonic()
        # Another subscription's turn is no such work, or each would lengthen the next.
        others_seconds = min(now - max(paused_at, self._turn_ends_at), MAX_TURN_SECONDS)
        self._turn_ends_at = max(self._turn_ends_at, now + max(TURN_SECONDS, others_seconds))

    def _writable_client(self) -> Client:
        client = self._client
        if client is None or not client.is_connected:
            raise BusError("not connected to NATS")
        if client.pending_data_size > MAX_UNSENT_BYTES:
            raise BusError("NATS is not taking messages")
        return client

    async def _add_subscription(self, wanted: _Wanted) -> None:
        self._subscriptions.append(wanted)
        if self._client is not None:
            # If this connection has just died, the next one subscribes.
            with contextlib.suppress(errors.Error):
                await _subscribe(self._client, wanted)

    async def _stay_connected(self) -> None:
        for server in itertools.cycle(self._servers):
            client, closed = _Client(), asyncio.Event()
            self._last_error = None
            try:
                await self._connect(client, server, closed)
                log.info("connected to NATS at %s", server.url)
                self._logged_failures.clear()
                cause = await self._watch(client, closed)
                log.warning("lost NATS at %s (%s); reconnecting", server.url, cause)
            except Exception as error:
                self._log_failure(server, self._last_error or error)
            finally:
                self._client = None
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(client.close(), PING_SECONDS)
            if self._closing:
                return
            await asyncio.sleep(RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _connect(self, client: Client, server: Server, closed: asyncio.Event) -> None:
        async def on_closed() -> None:
            closed.set()

        credentials = self._security.credentials
        async with asyncio.timeout(CONNECT_SECONDS):
            await client.connect(
                server.url,
                name="kvroute",
                user=server.user if server.password else None,
                password=server.password,
                token=None if server.password else server.user,
                user_credentials=credentials and RawCredentials(read_credentials(credentials)),
                tls=self._security.tls_context(),
                tls_handshake_first=self._security.tls_first,
                error_cb=self._on_error,
                closed_cb=on_closed,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                pending_size=0,
            )
        for wanted in self._subscriptions:
            await _subscribe(client, wanted)
        self.max_payload = client.max_payload
        self._client = client

    async def _watch(self, client: Client, closed: asyncio.Event) -> str:
        """Returns, with the cause, once the connection is closed or has gone silent."""
        missed_pings, stalled_at = 0, float("-inf")
        while client.is_connected and not self._closing:
            started, received = time.monotonic(), client.stats["in_msgs"]
            try:
                await client.flush(PING_SECONDS)
                missed_pings = 0
                await asyncio.wait_for(closed.wait(), PING_SECONDS)
            except errors.FlushTimeoutError:
                # The answer to a ping queues behind messages, which are a sign of life too.
                missed_pings = missed_pings + 1 if client.stats["in_msgs"] == received else 0
            except TimeoutError:
                pass
            if missed_pings >= MAX_MISSED_PINGS:
                return "it stopped answering"
            if time.monotonic() - started > 2 * PING_SECONDS + STALL_SECONDS:
                stalled_at = time.monotonic()
        if time.monotonic() - stalled_at < MAX_MISSED_PINGS * PING_SECONDS:
            # The server does not say how many messages it threw away.
            self.dropped_messages += 1
            return "this process fell behind, and messages were lost"
        return str(client.last_error or "closed")

    async def _on_error(self, error: Exception) -> None:
        if isinstance(error, errors.SlowConsumerError):
            self.dropped_messages += 1
            return
        if self.connected and "permissions violation" in str(error).lower():
            self._log_once("permissions", f"NATS refused a subject: {error}")
        self._last_error = error

    def _log_failure(self, server: Server, error: Exception) -> None:
        cause = str(error) or "no answer"
        self._log_once(server.url, f"cannot connect to NATS at {server.url}: {cause}; retrying")

    def _log_once(self, topic: str, text: str) -> None:
        if self._logged_failures.get(topic) != text and not self._closing:
            self._logged_failures[topic] = text
            log.warning("%s", text)


async def _subscribe(client: Client, wanted: _Wanted) -> None:
    wanted.made = await client.subscribe(
        wanted.subject,
        cb=wanted.callback,
        pending_msgs_limit=MAX_UNREAD_MESSAGES,
        pending_bytes_limit=MAX_UNREAD_BYTES,
    )
