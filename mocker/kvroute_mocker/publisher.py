"""The ZeroMQ event sockets of vLLM and SGLang: a PUB and a replay ROUTER for each DP rank."""

import asyncio
import time
from collections import deque

import msgspec
import zmq
import zmq.asyncio

from kvroute_common.errors import UserError
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.errors import Json

HIGH_WATER_MARK = 100_000
TOPIC = b""
END_OF_REPLAY = b"\xff" * 8
MAX_REPLAY_REQUEST_BYTES = 1024
PORT_RANGE_ATTEMPTS = 20


def rank_address(address: str, rank: int) -> str:
    """Raises ValueError for a port out of range, which ZeroMQ would wrap around."""
    if not address.startswith("tcp://"):
        return f"{address}_dp{rank}" if rank else address
    host, _, port = address.rpartition(":")
    if port == "*" and rank == 0:
        return address
    if not port.isdecimal() or int(port) + rank > 65535:
        raise ValueError(f"rank {rank} has no valid port")
    return f"{host}:{int(port) + rank}"


class Publisher:
    """`events` and `replay` are rank 0's addresses, with the ports that were bound."""

    def __init__(self, config: MockerConfig, events: str) -> None:
        self._context = zmq.Context()
        self._ranks = range(config.dp_size)
        self._next_seq = [0] * config.dp_size
        self._history = [deque[tuple[int, bytes]](maxlen=config.buffer_steps) for _ in self._ranks]
        self._replay_sockets: list[zmq.Socket[bytes]] = []
        self.replay: str | None = None
        try:
            self._sockets, self.events = self._open(zmq.PUB, events, config.events_connect)
            if config.replay:
                self._replay_sockets, self.replay = self._open(zmq.ROUTER, config.replay, False)
        except UserError:
            self._context.destroy(linger=0)
            raise
        self._tasks = [
            asyncio.create_task(self._serve_replays(rank, zmq.asyncio.Socket.from_socket(socket)))
            for rank, socket in enumerate(self._replay_sockets)
        ]

    def publish(self, rank: int, events: list[Json]) -> None:
        payload = msgspec.msgpack.encode((time.time(), events, rank))
        seq = self._next_seq[rank]
        self._next_seq[rank] += 1
        self._history[rank].append((seq, payload))
        self._sockets[rank].send_multipart((TOPIC, seq.to_bytes(8, "big"), payload), zmq.NOBLOCK)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._context.destroy(linger=0)

    def _open(self, kind: int, address: str, connect: bool) -> tuple[list[zmq.Socket[bytes]], str]:
        any_port = address.startswith("tcp://") and address.endswith((":0", ":*"))
        # The ports after the one that the kernel picks may be taken.
        attempts_left = PORT_RANGE_ATTEMPTS if any_port else 1
        while True:
            sockets = [self._socket(kind) for _ in self._ranks]
            base = address
            try:
                for rank, socket in enumerate(sockets):
                    (socket.connect if connect else socket.bind)(rank_address(base, rank))
                    if any_port and rank == 0:
                        base = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            except (zmq.ZMQError, ValueError) as error:
                for socket in sockets:
                    socket.close()
                attempts_left -= 1
                if not attempts_left:
                    raise UserError(
                        f"cannot open the ZMQ address {address}: {error}. It should look like "
                        "tcp://127.0.0.1:5557, and each DP rank takes the next port"
                    ) from error
            else:
                return sockets, base

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_REPLAY_REQUEST_BYTES)
        return socket

    async def _serve_replays(self, rank: int, socket: zmq.asyncio.Socket) -> None:
        with socket:
            while True:
                frames = await socket.recv_multipart()
                if len(frames) != 3:
                    continue
                client, first = frames[0], int.from_bytes(frames[2], "big")
                for seq, payload in [batch for batch in self._history[rank] if batch[0] >= first]:
                    await socket.send_multipart(
                        [client, b"", TOPIC, seq.to_bytes(8, "big"), payload]
                    )
                await socket.send_multipart([client, b"", b"", END_OF_REPLAY, b""])
