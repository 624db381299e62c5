"""An engine, its real sidecar core, and the ZeroMQ connections between them."""

from math import inf

from kvroute_common import wire
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.base import Description, RankReading, Reading
from kvroute_sidecar.files import CHECKPOINT_SECONDS
from kvroute_sidecar.poller import IDLE_SECONDS
from support.engine_model import RankModel

LOOPBACK_SECONDS = 0.0005
RECONNECT_SECONDS = 0.1


class Worker:
    def __init__(self, world, name):
        self.world, self.name, self.clock = world, name, world.clock
        self.rng = rng = world.rng
        self.page_size = rng.choice([4, 4, 8, 1])
        self.dp_size = rng.choice([1, 1, 2])
        self.has_replay = rng.random() < 0.85
        self.buffer_steps = rng.choice([10_000, 10_000, 12, 4])
        self.shows_start_time = not self.has_replay or rng.random() < 0.5
        self.keeps_state = rng.random() < 0.7
        self.config = SidecarConfig(
            pool="p",
            worker_id=name,
            engine="sglang" if self.page_size == 1 else "vllm",
            engine_url=f"http://{name}:8000",
            events="tcp://127.0.0.1:5557",
            replay="tcp://127.0.0.1:5657" if self.has_replay else None,
        )
        # The faults in force.
        self.event_loss = self.event_delay = 0.0
        self.link_cuts = self.replay_outages = 0
        self.ranks = self.core = self.checkpoint = None
        # Changes whenever the event connection breaks; None while there is none.
        self._connection = None
        self._replay_sockets = {}
        self._arrives_at = {}
        self._wake_at = inf
        self.start_engine()

    def start_engine(self):
        if self.ranks:
            return
        capacity = 160 // self.page_size
        seed = self.rng.choice([0, self.rng.getrandbits(32)])
        self.ranks = [
            RankModel(self.rng, self.page_size, capacity, self.buffer_steps, rank, seed)
            for rank in range(self.dp_size)
        ]
        self.started_at = self.clock.now
        # The ranks for which the sidecar needed events that the engine could no longer give.
        self.excused = set()
        self.reconnect()

    def stop_engine(self):
        self.ranks = None
        self.disconnect()

    def start_sidecar(self):
        if self.core:
            return
        self.core = core = SidecarCore(self.config, 1 + self.rng.getrandbits(52), self.clock.now)
        core.max_payload = self.world.max_payload
        if self.checkpoint:
            core.resume(self.checkpoint, self.clock.now)
        self._replay_sockets, self._wake_at = {}, inf
        self.reconnect()
        self._read_engine(core)
        self.clock.after(CHECKPOINT_SECONDS, self._save, core)

    def stop_sidecar(self):
        self.core = None
        self.disconnect()

    def disconnect(self):
        if self._connection is not None:
            self._connection = None
            self._replay_sockets = {}
            self._tell_sidecar_of_interruption()
        if self.ranks and not self.has_replay:
            self.excused.update(range(self.dp_size))

    def reconnect(self):
        self.clock.after(self.rng.uniform(0, RECONNECT_SECONDS), self._connect)

    def publish(self, rank, frames):
        if frames is None:
            return
        # With no replay, a loss on an unbroken connection can only show in a later batch.
        lost = self.has_replay and self.rng.random() < self.event_loss
        if self._connection and rank < len(self.core.ranks) and not lost:
            for _ in range(2 if self.rng.random() < self.event_loss / 4 else 1):
                self._send((rank, "live"), self._on_live, self._connection, rank, frames)
        elif not self.has_replay:
            self.excused.add(rank)

    def on_roll_call(self):
        self.core.on_roll_call(self.clock.now)
        self.poll()

    def answer_snapshot(self, payload):
        reply = self.core.answer_snapshot(payload, self.clock.now)
        assert len(reply) <= self.world.max_payload
        self.poll()
        return reply

    def poll(self):
        now = self.clock.now
        messages, replays = self.core.poll(now)
        for message in messages:
            self.world.publish(self, wire.encode(message))
        for rank, request in replays.items():
            if request.new_socket or rank not in self._replay_sockets:
                self._replay_sockets[rank] = object()
            self._send((rank, "ask"), self._serve, self._replay_sockets[rank], rank, request.start)
        due_at = self.core.due_at
        assert due_at > now, "the sidecar would spin"
        if due_at < self._wake_at:
            self._wake_at = due_at
            self.clock.at(due_at, self._wake, self.core, due_at)

    def _wake(self, core, time):
        if core is self.core and time == self._wake_at:
            self._wake_at = inf
            self.poll()

    def _connect(self):
        if self.core and self.ranks and not self.link_cuts and self._connection is None:
            self._connection = object()
            self._tell_sidecar_of_interruption()

    def _tell_sidecar_of_interruption(self):
        if self.core:
            self.core.on_interruption(None, self.clock.now)
            self.poll()

    def _send(self, stream, deliver, *arguments):
        """Each stream keeps its order, as TCP does."""
        arrives_at = self.clock.now + LOOPBACK_SECONDS + self.rng.random() * self.event_delay
        arrives_at = self._arrives_at[stream] = max(arrives_at, self._arrives_at.get(stream, 0))
        self.world.on_delayed(arrives_at, self.event_delay)
        self.clock.at(arrives_at, deliver, *arguments)

    def _on_live(self, connection, rank, frames):
        if connection is self._connection:
            self.core.on_event_frames(rank, frames, self.clock.now)
            self.poll()

    def _serve(self, socket, rank, start):
        is_open = self._connection and self._replay_sockets.get(rank) is socket
        if not is_open or self.replay_outages or self.rng.random() < self.event_loss:
            return
        model = self.ranks[rank]
        if model.log and model.log[0][0] > start:
            self.excused.add(rank)
        reply = model.replay(start)
        if len(reply) > 3 and self.rng.random() < self.event_loss:
            # A reply that overflows the engine's send queue loses its middle or its end.
            first = self.rng.randrange(2, len(reply))
            del reply[first : self.rng.randint(first, len(reply))]
        self._send((rank, "reply"), self._on_reply, socket, rank, reply)

    def _on_reply(self, socket, rank, reply):
        if self.core and self._replay_sockets.get(rank) is socket:
            for frames in reply:
                self.core.on_replay_frames(rank, frames, self.clock.now)
            self.poll()

    def _read_engine(self, core):
        if core is not self.core:
            return
        now, reading, known_ranks = self.clock.now, Reading(), len(core.ranks)
        if self.ranks:
            core.on_description(Description(models=("m",)))
            ranks = {
                model.rank: RankReading(
                    wire.Load(running_requests=0), 160, model.computed_tokens, model.requests
                )
                for model in self.ranks
            }
            reading = Reading(
                ranks, self.page_size, (self.shows_start_time and self.started_at) or None
            )
        core.on_reading(reading, now)
        core.on_health(bool(self.ranks), now)
        if self.ranks and not self.has_replay:
            self.excused.update(range(known_ranks, len(core.ranks)))
        self.poll()
        self.clock.after(IDLE_SECONDS, self._read_engine, core)

    def _save(self, core):
        if core is self.core and self.keeps_state:
            self.checkpoint = core.checkpoint()
            self.clock.after(CHECKPOINT_SECONDS, self._save, core)
