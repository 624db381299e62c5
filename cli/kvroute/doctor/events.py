"""Whether an engine's KV events can be received."""

import time
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from kvroute_common.errors import UserError

HANDSHAKE_MS = 2000


class Publisher(NamedTuple):
    """What an engine says of its event socket. An empty endpoint means that events are off."""

    endpoint: str
    binds: bool

    def address_from(self, engine_url: str) -> str | None:
        """Where to connect. It is always on the engine's own host, whatever the engine says."""
        port, host = self.endpoint.rpartition(":")[2], urlsplit(engine_url).hostname or ""
        if not (self.binds and port.isdigit()):
            return None
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class Subscriber:
    def __init__(self, address: str, *, binds: bool) -> None:
        self.address, self.binds = address, binds
        self.is_connected = False
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.SUB)

    async def __aenter__(self) -> Self:
        """Waits for the engine to connect: what it publishes before then is lost."""
        self._socket.ipv6 = "[" in self.address
        self._socket.subscribe(b"")
        monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        try:
            (self._socket.bind if self.binds else self._socket.connect)(self.address)
        except zmq.ZMQError as error:
            await self.__aexit__()
            in_use = error.errno == zmq.EADDRINUSE
            hint = "; if a sidecar listens there, run the doctor on the router" if in_use else ""
            raise UserError(
                f"cannot use {self.address} for events: {error.strerror}{hint}"
            ) from error
        self.is_connected = bool(await monitor.poll(HANDSHAKE_MS))
        # A bound socket sends its subscription only once it is polled.
        await self._socket.poll(100)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._context.destroy(linger=0)

    async def sees_stored_block(self, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while (left := deadline - time.monotonic()) > 0 and await self._socket.poll(
            int(left * 1e3)
        ):
            # Every wire version spells out the event's name.
            if b"BlockStored" in (await self._socket.recv_multipart())[-1]:
                return True
        return False
