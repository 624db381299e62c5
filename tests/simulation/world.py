"""Workers and routers on a faulty bus. A seed decides the pool, the traffic and every fault."""

import random
from collections import Counter

from xxhash import xxh3_64

from kvroute_common.wire import Tier
from kvroute_sidecar.batcher import ENVELOPE_BYTES
from simulation.clock import Clock
from simulation.routers import Router
from simulation.workers import Worker
from support.engine_model import held

PROMISE_SECONDS = 5.0
FAULTY_SECONDS = 8.0
HOP_SECONDS = 0.001
BUS_RECONNECT_SECONDS = 0.4
# Traffic stops this long before a check, so that its last events have arrived.
QUIET_SECONDS = 0.4
REQUESTS_PER_SECOND = 5


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.clock = Clock()
        # Small limits split deltas and page snapshots.
        self.max_payload = ENVELOPE_BYTES + 8 * rng.choice([6, 16, 100_000])
        self.loss = self.delay = self.duplication = 0.0
        self.bus_outages = 0
        self.cut_off = Counter()
        self.faults_end_at = self.clock.now
        self.seen = Counter()
        self.trace = xxh3_64()
        self._prompts = [[]]
        self.routers = {}
        self.workers = {f"w{n}": Worker(self, f"w{n}") for n in range(rng.randint(1, 3))}
        for worker in self.workers.values():
            self.clock.after(rng.uniform(0, 0.5), worker.start_sidecar)
        self.router_names = [f"r{n}" for n in range(rng.randint(1, 2))]
        for name in self.router_names:
            self.clock.after(rng.uniform(0, 0.5), self._start_router, name)

    def simulate(self):
        """Raises AssertionError if the promise is broken."""
        clock, rng, start = self.clock, self.rng, self.clock.now
        for _ in range(rng.randint(1, 8)):
            self._plan_fault(start + rng.uniform(0.5, FAULTY_SECONDS))
        if rng.random() < 0.25:
            self._plan_loss_of_last_events()
        self._plan_traffic(self.faults_end_at)
        while clock.now < self.faults_end_at:
            clock.run_until(self.faults_end_at)
        # Later traffic reveals gaps, so half the runs have none.
        if rng.random() < 0.5:
            self._plan_traffic(clock.now + PROMISE_SECONDS - QUIET_SECONDS)
        clock.run_until(clock.now + PROMISE_SECONDS)
        self._check_indexes()
        self._plan_traffic(clock.now + 0.6)
        clock.run_until(clock.now + 2.5)
        self._check_indexes()
        for router in self.routers.values():
            router.check_books()
            self.seen.update(router.tally)
        for worker in self.workers.values():
            self.seen.update(worker.core.counts)
        return self

    def run(self, worker, rank, tokens, salt):
        skip_cache = self.rng.random() < 0.1
        worker.publish(rank, worker.ranks[rank].run(tokens, salt, skip_cache))

    def publish(self, worker, payload):
        assert len(payload) <= self.max_payload
        self.trace.update(payload)
        for router in self.routers.values():
            self._carry(worker, router, self._to_router, router, router.on_worker_message, payload)

    def share(self, sender, payload):
        for router in self.routers.values():
            if router is not sender:
                self._carry(sender, router, self._to_router, router, router.on_share, payload)

    def request(self, router, worker, payload, on_reply):
        def answer():
            if worker.core:
                self._carry(worker, router, on_reply, worker.answer_snapshot(payload))

        self._carry(router, worker, answer)

    def on_delayed(self, arrives_at, delay):
        """A fault is not over while a message that it held up is on its way."""
        if delay:
            self.faults_end_at = max(self.faults_end_at, arrives_at)

    def _carry(self, sender, receiver, deliver, *arguments):
        rng = self.rng
        if self.bus_outages or self.cut_off[sender.name] or self.cut_off[receiver.name]:
            return
        for _ in range(2 if self.duplication and rng.random() < self.duplication else 1):
            if not self.loss or rng.random() >= self.loss:
                arrives_at = (
                    self.clock.now + HOP_SECONDS + (self.delay and self.delay * rng.random())
                )
                self.on_delayed(arrives_at, self.delay)
                self.clock.at(arrives_at, deliver, *arguments)

    def _to_router(self, router, handler, payload):
        if router.is_alive:
            handler(payload)

    def _start_router(self, name):
        if name not in self.routers:
            router = self.routers[name] = Router(self, name)
            for worker in self.workers.values():
                self._carry(router, worker, lambda w=worker: w.core and w.on_roll_call())

    def _stop_router(self, name):
        if router := self.routers.pop(name, None):
            router.is_alive = False

    def _plan_traffic(self, until):
        time = self.clock.now
        while (time := time + self.rng.expovariate(REQUESTS_PER_SECOND)) < until:
            self.clock.at(time, self._one_request)

    def _one_request(self):
        rng = self.rng
        earlier = rng.choice(self._prompts)
        shared = earlier[: rng.choice([48, rng.randint(0, 48)])]
        tokens = shared + rng.choices(range(3), k=rng.randint(1, 24))
        self._prompts.append(tokens)
        salt = rng.choice([None, None, None, "tenant"])
        worker = rng.choice(list(self.workers.values()))
        if self.routers and rng.random() < 0.5:
            rng.choice(list(self.routers.values())).serve(tokens, salt)
        elif worker.ranks:
            # Another client of the engine, so that caches change while routers know no worker.
            rank = rng.randrange(worker.dp_size)
            if rng.random() < 0.03:
                worker.publish(rank, worker.ranks[rank].clear())
            else:
                self.run(worker, rank, tokens, salt)

    def _plan_fault(self, begins_at):
        rng = self.rng
        worker = rng.choice(list(self.workers.values()))
        router = rng.choice(self.router_names)
        node = rng.choice([worker.name, router])
        share = rng.choice([0.2, 0.6, 1.0])

        def setting(owner, name, value):
            return lambda: setattr(owner, name, value), lambda: setattr(owner, name, 0.0)

        def nested(owner, name, on_begin=lambda: None, on_end=lambda: None):
            def change(step, then):
                setattr(owner, name, getattr(owner, name) + step)
                then()

            return lambda: change(1, on_begin), lambda: change(-1, on_end)

        faults = {
            "bus loss": setting(self, "loss", share),
            "bus delay": setting(self, "delay", 2 * share),
            "bus duplication": setting(self, "duplication", share),
            "bus restart": nested(self, "bus_outages"),
            "partition": (
                lambda: self.cut_off.update([node]),
                lambda: self.cut_off.subtract([node]),
            ),
            "router restart": (
                lambda: self._stop_router(router),
                lambda: self._start_router(router),
            ),
            "sidecar restart": (worker.stop_sidecar, worker.start_sidecar),
            "engine restart": (worker.stop_engine, worker.start_engine),
            "event loss": setting(worker, "event_loss", share),
            "event delay": setting(worker, "event_delay", share),
            "event link cut": nested(worker, "link_cuts", worker.disconnect, worker.reconnect),
            "replay outage": nested(worker, "replay_outages"),
        }
        name = rng.choice(list(faults))
        begin, end = faults[name]
        ends_at = begins_at + rng.choice([0.05, 0.5, 2.0, 5.0]) * rng.uniform(0.5, 1.5)
        self.seen[name] += 1
        self.faults_end_at = max(self.faults_end_at, ends_at)
        self.clock.at(begins_at, begin)
        # The time that a client takes to reconnect counts against the promise.
        lag = rng.uniform(0, BUS_RECONNECT_SECONDS) if name in ("bus restart", "partition") else 0
        self.clock.at(ends_at + lag, end)

    def _plan_loss_of_last_events(self):
        """Only this loss shows no gap, and faults at random times seldom end on it."""
        worker = self.rng.choice(list(self.workers.values()))
        self.seen["last events lost"] += 1
        self.clock.at(self.faults_end_at, setattr, worker, "event_loss", 1.0)
        self.faults_end_at += 1.0
        self.clock.at(self.faults_end_at, setattr, worker, "event_loss", 0.0)

    def _check_indexes(self):
        for worker in self.workers.values():
            for model in worker.ranks:
                truth = model.truth()
                for router in self.routers.values():
                    self._check_copy(router, worker, model.rank, truth)

    def _check_copy(self, router, worker, rank, truth):
        where = f"{router.name}'s copy of {worker.name} rank {rank}"
        target = router.fleet.target(worker.name, rank)
        assert target is not None, f"{where} is missing"
        assert target.is_synced, f"{where} is not synced: {target.copy.doubt}"
        assert target.worker.reported_state == "ready", f"{where} is not ready"
        for tier, blocks in truth.items():
            found, total = held(router.fleet, target, tier, blocks)
            assert total == len(found), f"{where} has {tier.name} blocks that the engine lacks"
            # A reset makes the device's view whole again, but not that of the tiers that it spares.
            if target.is_complete and (tier is Tier.DEVICE or rank not in worker.excused):
                assert found == blocks, (
                    f"{where} lacks {tier.name} blocks but claims to be complete"
                )
        if not target.is_complete:
            assert rank in worker.excused, f"{where} is incomplete, though replay has every event"
        self.seen["complete" if target.is_complete else "incomplete"] += 1
