"""The bus within one process, for `serve` and `demo`."""

import asyncio
from typing import NamedTuple

from kvroute_common.bus import BusError, MessageHandler, RequestHandler

# The same as NATS's default, so that messages are split in the same places.
MAX_PAYLOAD = 2**20


class _Subscription(NamedTuple):
    owner: "MemoryBus"
    handler: MessageHandler | RequestHandler
    replies: bool


class MemoryBus:
    """Share the bus itself, which `close` leaves alone, or give each user a `connect()` view.

    Delivery goes through the event loop's own queue, so it keeps order and drops nothing.
    """

    max_payload = MAX_PAYLOAD
    dropped_messages = 0

    def __init__(self) -> None:
        self.connected = True
        self._is_view = False
        self._subscriptions: dict[str, list[_Subscription]] = {}

    def connect(self) -> "MemoryBus":
        """A view of this bus. Closing it ends its own subscriptions and no others."""
        view = MemoryBus()
        view._is_view = True
        view._subscriptions = self._subscriptions
        return view

    async def start(self) -> None:
        pass

    async def subscribe(self, subject: str, handler: MessageHandler) -> None:
        self._subscriptions.setdefault(subject, []).append(_Subscription(self, handler, False))

    async def unsubscribe(self, subject: str, handler: MessageHandler) -> None:
        subscriptions = self._subscriptions.pop(subject, [])
        if kept := [each for each in subscriptions if each != (self, handler, False)]:
            self._subscriptions[subject] = kept

    async def serve(self, subject: str, handler: RequestHandler) -> None:
        self._subscriptions.setdefault(subject, []).append(_Subscription(self, handler, True))

    async def publish(self, subject: str, payload: bytes) -> None:
        loop = asyncio.get_running_loop()
        for subscription in self._recipients(subject, payload):
            loop.call_soon(subscription.handler, payload)

    async def request(self, subject: str, payload: bytes, timeout_seconds: float) -> bytes:
        # Whatever was published before the request is delivered before it.
        await asyncio.sleep(0)
        for subscription in self._recipients(subject, payload):
            if subscription.replies:
                return subscription.handler(payload) or b""
        raise BusError(f"nobody answers on {subject}")

    async def close(self) -> None:
        if not self._is_view:
            return
        self.connected = False
        for subject, subscriptions in list(self._subscriptions.items()):
            subscriptions[:] = [each for each in subscriptions if each.owner is not self]
            if not subscriptions:
                del self._subscriptions[subject]

    def _recipients(self, subject: str, payload: bytes) -> list[_Subscription]:
        if not self.connected:
            raise BusError("the bus is closed")
        if len(payload) > self.max_payload:
            raise BusError(f"a message of {len(payload)} bytes is over the bus's limit")
        wildcard = subject.rpartition(".")[0] + ".*"
        return self._subscriptions.get(subject, []) + self._subscriptions.get(wildcard, [])
