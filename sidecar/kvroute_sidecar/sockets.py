"""One rank's ZeroMQ sockets, read without blocking from the event loop."""

import asyncio
from collections.abc import Callable
from math import inf
from uuid import uuid4

import zmq

from kvroute_common.errors import UserError
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.batches import replay_request
from kvroute_sidecar.sequencer import ReplayRequest

# Beyond this many queued messages the engine drops, and replay repairs.
MAX_QUEUED_MESSAGES = 10_000
MAX_MESSAGE_BYTES = 64 * 2**20
# Keeps the loop responsive during a long replay.
MESSAGES_PER_TURN = 128
# ZeroMQ reconnects by itself, except after a protocol error such as an oversized message.
REOPEN_SECONDS = 2.0

# Plain integers, since each operation on an enum costs a microsecond or so.
_EVENTS, _RCVMORE, _POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)

Frames = list[bytes]


class _Socket:
    def __init__(self, socket: zmq.Socket[bytes], wake: Callable[[], None]) -> None:
        self.socket = socket
        self._wake = wake
        self._descriptor = socket.fileno()
        asyncio.get_running_loop().add_reader(self._descriptor, self._on_signal)

    def _on_signal(self) -> None:
        # Asking clears the descriptor, which then stays quiet until the queue has been emptied.
        if self._is_readable():
            self._wake()

    def _is_readable(self) -> bool:
        return bool(int(self.socket.get(_EVENTS)) & _POLLIN)

    def read(self) -> list[Frames]:
        messages: list[Frames] = []
        while len(messages) < MESSAGES_PER_TURN and self._is_readable():
            frames = [self.socket.recv()]
            while self.socket.get(_RCVMORE):
                frames.append(self.socket.recv())
            messages.append(frames)
        return messages

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        self.socket.close(linger=0)


def _new_socket(kind: int, address: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
    socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    socket.set(zmq.IPV6, "[" in address)
    # An engine on another host can vanish without closing its connection.
    for option in (zmq.TCP_KEEPALIVE, zmq.TCP_KEEPALIVE_IDLE, zmq.TCP_KEEPALIVE_INTVL):
        socket.set(option, 1)
    socket.set(zmq.TCP_KEEPALIVE_CNT, 3)
    return socket


class RankSockets:
    def __init__(self, config: SidecarConfig, rank: int, wake: Callable[[], None]) -> None:
        self._config, self._rank, self._wake = config, rank, wake
        self._replay: _Socket | None = None
        self._open_events()

    def read_into(self, core: SidecarCore, now: float) -> bool:
        """Says whether more may be waiting."""
        live = self._events.read()
        # Read second and reported first, so that no batch of a new engine passes for the old one's.
        if changes := self._monitor.read():
            core.on_interruption(self._rank, now)
            down = int.from_bytes(changes[-1][0][:2], "little") == zmq.EVENT_DISCONNECTED
            core.ranks[self._rank].is_connected = not down
            self._reopen_at = now + REOPEN_SECONDS if down and self._config.events else inf
        for frames in live:
            core.on_event_frames(self._rank, frames, now)
        replayed = self._replay.read() if self._replay else []
        for frames in replayed:
            core.on_replay_frames(self._rank, frames, now)
        if now >= self._reopen_at and not live:
            self._close_events()
            self._open_events()
        return MESSAGES_PER_TURN in (len(live), len(replayed), len(changes))

    def ask(self, request: ReplayRequest) -> None:
        if self._replay and request.new_socket:
            self._replay.close()
            self._replay = None
        try:
            if self._replay is None:
                address = self._config.replay_of(self._rank)
                self._replay = _Socket(_new_socket(zmq.DEALER, address), self._wake)
                self._replay.socket.connect(address)
            self._replay.socket.send_multipart(replay_request(request.start), zmq.NOBLOCK)
        except zmq.ZMQError:
            # The request times out, and the next one takes a new socket.
            pass

    def close(self) -> None:
        self._close_events()
        if self._replay:
            self._replay.close()

    def _open_events(self) -> None:
        address = self._config.events_of(self._rank)
        socket = _new_socket(zmq.SUB, address)
        socket.subscribe(b"")
        changes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        monitor = socket.get_monitor_socket(changes, f"inproc://monitor-{uuid4()}")
        self._monitor, self._events = _Socket(monitor, self._wake), _Socket(socket, self._wake)
        self._reopen_at = inf
        verb, attach = (
            ("listen on", socket.bind)
            if self._config.events_bind
            else ("connect to", socket.connect)
        )
        try:
            attach(address)
        except zmq.ZMQError as error:
            self._close_events()
            raise UserError(f"cannot {verb} {address}: {zmq.strerror(error.errno or 0)}") from error

    def _close_events(self) -> None:
        self._events.socket.disable_monitor()
        self._monitor.close()
        self._events.close()
