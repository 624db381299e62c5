"""A mocker's engine in virtual time, with a record of all that it announces."""

import math
from collections import Counter

from kvroute_common.wire import Tier
from kvroute_mocker.core import Cleared, Engine, EngineConfig, Listener, Moved, Request, Stored

BLOCK = 4


def request(prompt_tokens, output_tokens=1, chain=1, **fields):
    """Requests with the same `chain` share all their tokens."""
    blocks = (prompt_tokens + output_tokens) // BLOCK
    hashes = [chain * 100_000 + number for number in range(blocks)]
    return Request(prompt_tokens, output_tokens, hashes, **fields)


class Recorder(Listener):
    """`log` has (kind, time, rank, value) in the order of announcement."""

    def __init__(self, blocks=64, **config):
        self.log = []
        config = EngineConfig(cache_tokens=blocks * BLOCK, block_size=BLOCK, **config)
        self.engine = Engine(config, self)
        self.now = 0.0

    def kv_events(self, rank, events, now):
        self.log += [(type(event).__name__.lower(), now, rank, event) for event in events]

    def output(self, request, now):
        self.log.append(("output", now, request.rank, (request, request.generated)))

    def stage(self, request, stage, now):
        self.log.append((stage.name.lower(), now, request.rank, request))

    def load(self, rank, load, now):
        self.log.append(("load", now, rank, load))

    def pass_done(self, rank, metrics, now):
        self.log.append(("pass", now, rank, metrics))

    def submit(self, *requests):
        for each in requests:
            self.engine.submit(each, self.now)
        return requests[0]

    def step(self):
        """Moves to the engine's next wake: a pass's start, or its end and the next one's start."""
        self.now = self.engine.wake_at
        self.engine.advance(self.now)

    def enter_pass(self):
        """Starts a pass, moves to its middle, and forgets what was announced so far."""
        self.step()
        self.now = (self.now + self.engine.wake_at) / 2
        self.log.clear()

    def run(self, *requests):
        if requests:
            self.submit(*requests)
        while self.engine.wake_at != math.inf:
            self.step()

    def kinds(self):
        return [kind for kind, *_ in self.log]

    def values(self, kind):
        return [value for found, _, _, value in self.log if found == kind]

    def times(self, kind):
        return [time for found, time, _, _ in self.log if found == kind]

    def output_times(self, request):
        outputs = zip(self.values("output"), self.times("output"), strict=True)
        return {generated: time for (found, generated), time in outputs if found is request}

    def announced_copies(self, rank, tier=Tier.DEVICE):
        """The cache that the events describe. Fails on an event that cannot be applied."""
        tiers = {Tier.DEVICE: Counter(), Tier.HOST: Counter()}
        for kind, _, found, event in self.log:
            if found != rank or kind not in ("stored", "removed", "moved", "cleared"):
                continue
            if isinstance(event, Cleared):
                tiers = {each: Counter() for each in tiers}
                continue
            if isinstance(event, Stored):
                assert event.parent is None or tiers[event.tier][event.parent] > 0
            else:
                copies = tiers[event.source if isinstance(event, Moved) else event.tier]
                copies.subtract(event.hashes)
                assert all(copies[block_hash] >= 0 for block_hash in event.hashes)
            if isinstance(event, Stored | Moved):
                tiers[event.tier].update(event.hashes)
        return +tiers[tier]
