"""At-most-once publish, subscribe and request, over NATS or within one process."""

from collections.abc import Callable
from typing import Protocol

MessageHandler = Callable[[bytes], None]
RequestHandler = Callable[[bytes], bytes]


class BusError(Exception):
    """A message could not be sent, or a request got no answer."""


class Bus(Protocol):
    """Handlers run on the event loop, in the order of publication, and must not block."""

    @property
    def connected(self) -> bool: ...

    @property
    def max_payload(self) -> int:
        """The largest message, in bytes."""

    @property
    def dropped_messages(self) -> int:
        """Messages lost because a subscriber of ours fell behind."""

    async def start(self) -> None:
        """Returns at once. Connecting, and reconnecting, go on in the background for ever."""

    async def subscribe(self, subject: str, handler: MessageHandler) -> None:
        """Holds from now on, connected or not. A last token of `*` matches any token."""

    async def unsubscribe(self, subject: str, handler: MessageHandler) -> None:
        """Messages that have already arrived may still be handled."""

    async def serve(self, subject: str, handler: RequestHandler) -> None:
        """Like `subscribe`, but what the handler returns is the reply."""

    async def publish(self, subject: str, payload: bytes) -> None:
        """Raises BusError while disconnected: stale messages are worth less than a snapshot."""

    async def request(self, subject: str, payload: bytes, timeout_seconds: float) -> bytes:
        """Raises BusError when nobody answers in time."""

    async def close(self) -> None: ...
