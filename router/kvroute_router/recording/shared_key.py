"""The key of a trace's ids. Routers on one bus agree on it, so their files can be joined."""

import asyncio
import contextlib
import secrets
import time
from hashlib import blake2b
from typing import Annotated, NamedTuple

import msgspec

from kvroute_common import wire
from kvroute_common.bus import Bus, BusError

ANNOUNCE_SECONDS = 0.25


class _Key(NamedTuple):
    made_at: float
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=blake2b.MAX_KEY_SIZE)]


class SharedKey:
    """The oldest key wins, so it lasts for as long as any router that knows it."""

    def __init__(self) -> None:
        self._key = _Key(time.time(), secrets.token_bytes(32))

    @property
    def secret(self) -> bytes:
        return self._key.secret

    async def keep_agreeing(self, bus: Bus, subject: str) -> None:
        await bus.subscribe(subject, self._on_message)
        while True:
            with contextlib.suppress(BusError):
                await bus.publish(subject, wire.encode(self._key))
            await asyncio.sleep(ANNOUNCE_SECONDS)

    def _on_message(self, payload: bytes) -> None:
        with contextlib.suppress(*wire.MALFORMED):
            self._key = min(self._key, msgspec.msgpack.decode(payload, type=_Key))
