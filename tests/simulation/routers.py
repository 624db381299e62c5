"""One life of a router: the real routing core, and a stand-in proxy."""

import random
from collections import Counter

from kvroute_common.hashing import pack_tokens
from kvroute_router.base.metrics import Outcome
from kvroute_router.base.prompt import Prompt
from kvroute_router.routing.core import RoutingCore
from kvroute_router.routing.policies import load_policy
from kvroute_router.routing.request import RouteRequest
from kvroute_router.routing.settings import RoutingSettings
from kvroute_router.workers import loads, snapshots

# Five times slower than a live router, which saves time and can only delay recovery.
TICK_SECONDS = 0.1
PROBE_TICKS = 10
MAX_ATTEMPTS = 3


class Router:
    def __init__(self, world, name):
        self.world, self.name, self.clock, self.rng = world, name, world.clock, world.rng
        rng = random.Random(self.rng.getrandbits(64))
        settings = RoutingSettings(saturation_tokens=self.rng.choice([30, 8192]))
        router_id = f"{name}-{rng.getrandbits(32)}"
        self.core = RoutingCore(load_policy("kv"), settings, router_id=router_id, rng=rng)
        self.fleet = self.core.fleet
        self.is_alive = True
        self.running = set()
        self.tally = Counter()
        self._tick(0)

    def on_worker_message(self, payload):
        self.fleet.on_message(payload, self.clock.now)
        self._fetch_snapshots()

    def on_share(self, payload):
        self.core.on_replica_message(payload, self.clock.now)

    def serve(self, tokens, salt):
        request = RouteRequest(
            arrived_at=self.clock.now,
            prompts=[Prompt(pack_tokens(tokens), len(tokens), True)],
            model="m",
            cache_salt=salt,
            is_streaming=self.rng.random() < 0.7,
        )
        self.tally["requests"] += 1
        self._submit(request, tokens)

    def check_books(self):
        """Call once every request has ended, and every replica's load has had time to expire."""
        in_flight, table = self.core.in_flight, self.fleet.loads.values
        assert not self.running and not self.core.queue, "a request never ended"
        assert in_flight.open_leases == 0, f"{in_flight.open_leases} leases are still charged"
        assert not in_flight.awaited, "a promise outlived its lease"
        for target in self.fleet.targets():
            own = target.own_requests, target.own_prefill_tokens, target.own_context_tokens
            shared = table[[loads.PREFILL_TOKENS, loads.HELD_TOKENS], target.slot]
            assert not any(own) and not shared.any(), f"load is left on {target.worker.id}"
        outcomes = self.fleet.metrics.phases["both"].outcomes
        counted = sum(c._value.get() for name, c in outcomes.items() if name != Outcome.RETRIED)
        assert counted == self.tally["requests"], "a request was not counted exactly once"

    def _tick(self, number):
        if not self.is_alive:
            return
        now = self.clock.now
        self.core.tick(now)
        assert self.core.in_flight.open_leases == len(self.running), "a lease is miscounted"
        self._fetch_snapshots()
        if share := self.core.replicas.share(now):
            self.world.share(self, share)
        if number % PROBE_TICKS == 0:
            self.fleet.sweep()
            for worker in self.fleet.needing_probes():
                is_up = self.world.workers[worker.id].ranks
                self.fleet.on_probe(worker, "ready" if is_up else "unhealthy", now)
        self.clock.after(TICK_SECONDS, self._tick, number + 1)

    def _fetch_snapshots(self):
        if self.fleet.snapshots.has_work:
            for fetch in self.fleet.snapshots.due(self.clock.now):
                self._fetch(fetch)

    def _fetch(self, fetch):
        unanswered = [fetch]

        def on_reply(payload):
            if unanswered and self.is_alive:
                self.fleet.snapshots.on_reply(unanswered.pop(), payload, self.clock.now)
                self._fetch_snapshots()

        self.world.request(self, self.world.workers[fetch.worker_id], fetch.payload, on_reply)
        self.clock.after(snapshots.TIMEOUT_SECONDS, on_reply, None)

    def _submit(self, request, tokens):
        def on_decision(routed):
            if routed.lease:
                self.running.add(routed)
                self.tally["leases"] += 1
                self.clock.after(self.rng.uniform(0, 0.05), self._prefill, routed, tokens)

        routed = self.core.submit(request, self.clock.now, on_decision)
        if routed.entry:
            self.clock.after(self.rng.uniform(0, 0.2), self._leave_queue, routed)

    def _leave_queue(self, routed):
        if routed.entry:
            routed.end(Outcome.CANCELLED, self.clock.now)

    def _prefill(self, routed, tokens):
        if not self.is_alive:
            return
        now, request, lease = self.clock.now, routed.request, routed.lease
        worker = self.world.workers[lease.worker.id]
        if not worker.ranks or self.rng.random() < 0.03:
            self.running.remove(routed)
            routed.fail(lease, routed.attempts < MAX_ATTEMPTS and self.rng.random() < 0.9, now)
            return
        routed.accepted(lease, now)
        self.world.run(worker, lease.target.rank, tokens, request.cache_salt)
        if request.is_streaming and self.rng.random() < 0.9:
            routed.first_token(now)
            routed.output(self.rng.randrange(1, 40), now)
        outcome = self.rng.choice([Outcome.OK, Outcome.OK, Outcome.CANCELLED, Outcome.FAILED])
        self.clock.after(self.rng.uniform(0, 0.5), self._end, routed, outcome)

    def _end(self, routed, outcome):
        if not self.is_alive:
            return
        self.running.discard(routed)
        routed.end(outcome, self.clock.now)
        if self.rng.random() < 0.2:
            # A client that leaves just as its request ends ends it a second time.
            self.clock.after(self.rng.uniform(0, 0.1), self._end, routed, Outcome.CANCELLED)
