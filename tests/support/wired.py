"""A real sidecar core wired to a real router core, in virtual time."""

import base64
import json
import random
from pathlib import Path

import msgspec

from kvroute_common import wire
from kvroute_common.hashing import pack_tokens
from kvroute_common.wire import Tier
from kvroute_router.base.prompt import Prompt
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.policies import load_policy
from kvroute_router.routing.request import RouteRequest
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.core import SidecarCore
from kvroute_sidecar.engines.base import Description
from support.engine_model import frames, held

DATA = Path(__file__).parent.parent / "data"
WINDOW_SECONDS = SidecarConfig.batch_window_seconds
EVENTS, REPLAY = "tcp://127.0.0.1:5557", "tcp://127.0.0.1:5657"


def records(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def raw_frames(encoded):
    return [base64.b64decode(frame) for frame in encoded]


def stored(hashes, tokens, parent=None, block_size=4, **fields):
    event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": list(tokens)}
    return {"type": "BlockStored", **event, "block_size": block_size, **fields}


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, **fields}


class Wired:
    """Messages are lost while `muted`. `engine` is a RankModel that answers replay requests."""

    def __init__(self, engine_model=None, adapters=(), **settings):
        self.now, self.engine, self.muted = 100.0, engine_model, False
        self.sent, self.replay_starts, self._next_seqs = [], [], {}
        self._description = Description(models=("m",), adapters=adapters)
        defaults = {"events": EVENTS, "replay": REPLAY if engine_model else None}
        self.config = SidecarConfig(
            pool="p", worker_id="w", engine_url="http://w:8000", **(defaults | settings)
        )
        self.new_router()
        self.new_sidecar()

    def new_router(self):
        self.router = RoutingCore(load_policy("kv"), rng=random.Random(0))
        self.fleet = self.router.fleet

    def new_sidecar(self, checkpoint=None):
        self.core = SidecarCore(self.config, epoch=1 + len(self.sent), now=self.now)
        if checkpoint is not None:
            self.core.resume(checkpoint, self.now)
        self.core.on_description(self._description)
        self.core.on_health(True, self.now)
        self.poll()

    def poll(self):
        while True:
            messages, replays = self.core.poll(self.now)
            self.sent += messages
            for message in () if self.muted else messages:
                self.fleet.on_message(wire.encode(message), self.now)
            for rank, request in replays.items():
                self.replay_starts.append(request.start)
                for reply in self.engine.replay(request.start) if self.engine else ():
                    self.core.on_replay_frames(rank, reply, self.now)
            fetches = self.fleet.snapshots.due(self.now)
            for fetch in fetches:
                reply = self.core.answer_snapshot(fetch.payload, self.now)
                self.fleet.snapshots.on_reply(fetch, reply, self.now)
            if not (replays or fetches):
                return

    def advance(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, max(self.now, self.core.due_at))
            self.poll()

    def feed(self, message, rank=0, wait=0.2):
        if message is not None:
            self.core.on_event_frames(rank, message, self.now)
        self.poll()
        self.advance(wait)

    def publish(self, *events, rank=0, wait=0.2, skip=0):
        seq = self._next_seqs.get(rank, 0) + skip
        self._next_seqs[rank] = seq + 1
        self.feed(frames(seq, msgspec.msgpack.encode([self.now, events, rank])), rank, wait)

    def cached(self, tokens, rank=0, **fields):
        """The device hit that the router predicts."""
        prompt = Prompt(pack_tokens(tokens), len(tokens), True)
        request = RouteRequest(arrived_at=self.now, prompts=[prompt], **({"model": "m"} | fields))
        found = self.router.preview(request, self.now).main.candidates
        ranks = [target.rank for target in found.group.targets]
        return int(found.cached_tokens[ranks.index(rank)])

    def blocks(self, tier=Tier.DEVICE, rank=0):
        return self.fleet.target("w", rank).copy.block_count(tier)

    def of_type(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]

    @property
    def heartbeat(self):
        return self.of_type(wire.Heartbeat)[-1]

    @property
    def is_complete(self):
        return self.fleet.target("w", 0).is_complete

    def assert_exact(self, model=None):
        target = self.fleet.target("w", 0)
        assert target.is_synced
        assert target.is_complete
        for tier, blocks in (model or self.engine).truth().items():
            assert held(self.fleet, target, tier, blocks) == (blocks, len(blocks))
