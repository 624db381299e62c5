"""A routing core in virtual time, fed by scripted sidecars."""

import random
from functools import reduce
from operator import xor

from kvroute_common import wire
from kvroute_common.hashing import chain, pack_hashes, pack_tokens, unpack_hashes
from kvroute_common.wire import Tier
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt
from kvroute_router.prompts.builtin import WORDS
from kvroute_router.routing.core import TICK_SECONDS, RoutingCore
from kvroute_router.routing.policies import load_policy
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.routing.status import describe_target


def tokens(count, seed=0):
    return random.Random(seed).choices(range(50_000), k=count)


class Sidecar:
    """Speaks for one rank. Messages go nowhere while it is `muted`."""

    def __init__(self, pool, name, block_size=16, **traits):
        self.pool, self.name, self.block_size = pool, name, block_size
        self.traits = {"url": f"http://{name}:8000", "engine": "vllm", "models": ("m",), **traits}
        self.blocks = {tier: set() for tier in Tier}
        self.epoch, self.seq = 1, 0
        self.load = wire.Load()
        self.complete, self.muted = True, False

    def hashes(self, token_ids, seed=0):
        return unpack_hashes(chain(pack_tokens(token_ids), self.block_size, seed))

    def store(self, token_ids, tier=Tier.DEVICE, seed=0, start=0):
        self.change(stored=self.hashes(token_ids, seed)[start:], tier=tier)

    def change(self, removed=(), stored=(), tier=Tier.DEVICE):
        self.blocks[tier] = self.blocks[tier] - set(removed) | set(stored)
        self.seq += 1
        packed = {"removed": pack_hashes(removed), "stored": pack_hashes(stored)}
        self.send(wire.Delta(self.name, 0, self.epoch, self.seq, tier, **packed))

    def beat(self):
        digests = [wire.TierDigest(t, len(b), reduce(xor, b)) for t, b in self.blocks.items() if b]
        rank = wire.RankState(
            0, self.epoch, self.seq, tuple(digests), self.complete, 4096, self.load
        )
        self.send(
            wire.Heartbeat(self.name, ranks=(rank,), block_size=self.block_size, **self.traits)
        )

    def send(self, message):
        if not self.muted:
            self.pool.fleet.on_message(wire.encode(message), self.pool.now)

    def page(self, payload):
        number = wire.decode_snapshot_request(payload).page
        blocks = pack_hashes(self.blocks[Tier(number)])
        page = wire.SnapshotPage(1, self.epoch, self.seq, number, len(Tier), Tier(number), blocks)
        return None if self.muted else wire.encode(page)


class Pool:
    def __init__(self, workers=3, policy="kv", seed=0, core=None, **settings):
        self.now = 100.0
        policy = load_policy(policy) if isinstance(policy, str) else policy
        self.core = RoutingCore(
            policy, RoutingSettings(**settings), rng=random.Random(seed), **(core or {})
        )
        self.fleet = self.core.fleet
        self.sidecars = {}
        self.released = []
        self._beat_at = self.now
        for number in range(workers):
            self.add(f"w{number}")

    def __getitem__(self, name):
        return self.sidecars[name]

    def add(self, name, **traits):
        sidecar = self.sidecars[name] = Sidecar(self, name, **traits)
        sidecar.beat()
        self.answer_snapshots()
        return sidecar

    def answer_snapshots(self):
        while fetches := self.fleet.snapshots.due(self.now):
            for fetch in fetches:
                reply = self.sidecars[fetch.worker_id].page(fetch.payload)
                self.fleet.snapshots.on_reply(fetch, reply, self.now)

    def advance(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            if self.now - self._beat_at >= wire.HEARTBEAT_SECONDS:
                self._beat_at = self.now
                for sidecar in self.sidecars.values():
                    sidecar.beat()
            self.answer_snapshots()
            self.core.tick(self.now)

    def request(self, token_ids, **fields):
        prompt = Prompt(pack_tokens(token_ids), len(token_ids), True)
        return RouteRequest(arrived_at=self.now, prompts=[prompt], **{"model": "m", **fields})

    def submit(self, token_ids, **fields):
        """A request that has to wait is added to `released` when it is decided."""
        submitted = []

        def on_decision(routed):
            self.released.extend(submitted)
            submitted.clear()

        routed = self.core.submit(self.request(token_ids, **fields), self.now, on_decision)
        if routed.entry:
            submitted.append(routed)
        return routed

    def run(self, token_ids, **fields):
        """A whole successful request, whose engine says nothing. Returns the worker's name."""
        routed = self.submit(token_ids, **fields)
        routed.first_token(self.now)
        routed.end(Outcome.OK, self.now)
        return routed.lease.worker.id

    def candidates(self, token_ids, figure="cached_tokens", **fields):
        plan = self.core.preview(self.request(token_ids, **fields), self.now)
        found = plan.main.candidates
        names = [target.worker.id for target in found.group.targets]
        return dict(zip(names, getattr(found, figure).tolist(), strict=True))

    def described(self, name):
        return describe_target(self.core, self.fleet.target(name, 0), self.now)

    def metric(self, name, **labels):
        return self.fleet.metrics.registry.get_sample_value(f"kvroute_{name}", labels) or 0


def chat(words, seed=0, **fields):
    """A chat body whose question has that many of the builtin tokenizer's tokens."""
    question = " ".join(random.Random(seed).choices(WORDS, k=words))
    return {"model": "m", "messages": [{"role": "user", "content": question}], **fields}
