"""Real routers and simulated workers, joined by a bus that loses nothing."""

import random

from kvroute_bench.report import Tally
from kvroute_bench.sim.clock import Clock
from kvroute_bench.sim.scenario import Scenario
from kvroute_bench.sim.worker import SimWorker
from kvroute_common import wire
from kvroute_mocker.core import EngineConfig
from kvroute_router.routing.core import TICK_SECONDS, RoutingCore
from kvroute_router.routing.policies import load_policy

# Time for the routers to find the workers and each other before the first request.
SETTLING_S = 2.0


class Cluster:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.clock = Clock(-SETTLING_S)
        self.random = random.Random(scenario.seed)
        self.tally = Tally()
        self.workers: dict[str, SimWorker] = {}
        self._gpus = scenario.pool.size
        # GPU-seconds so far are this plus `_gpus` times the time.
        self._gpu_seconds_offset = 0.0
        self.routers = [self._new_router(f"r{number}") for number in range(scenario.routers)]
        for role in scenario.pool.roles:
            self.add_worker(role)
        self.clock.repeat(TICK_SECONDS, self._tick)

    @property
    def gpu_hours(self) -> float:
        """At one GPU a worker, from when it was asked for until it had drained."""
        return (self._gpu_seconds_offset + self._gpus * self.clock.now) / 3600

    def count_gpus(self, added: int) -> None:
        self._gpus += added
        self._gpu_seconds_offset -= added * self.clock.now

    def add_worker(self, role: wire.Role) -> SimWorker:
        scenario, number = self.scenario, len(self.workers)
        config = EngineConfig(
            cache_tokens=scenario.cache_tokens,
            host_cache_tokens=scenario.host_cache_tokens,
            block_size=scenario.block_size,
            timing=scenario.timing,
            speedup=scenario.worker_speeds[number % len(scenario.worker_speeds)],
            merge_copies=True,
        )
        worker = SimWorker(f"w{number}", role, config, self.clock, self._publish, self.tally)
        self.workers[worker.id] = worker
        self.tally.expect_worker(worker.id)
        return worker

    def share_load(self, sender: RoutingCore) -> None:
        """Call after anything that may have changed the router's leases."""
        if len(self.routers) > 1 and (payload := sender.replicas.share(self.clock.now)):
            self.clock.send(self._deliver_share, payload)

    def _new_router(self, router_id: str) -> RoutingCore:
        policy = load_policy(self.scenario.policy)
        return RoutingCore(policy, self.scenario.routing, router_id=router_id, rng=self.random)

    def _publish(self, message: wire.WorkerMessage) -> None:
        if isinstance(message, wire.Goodbye):
            self.count_gpus(-1)
        self.clock.send(self._deliver, message)

    def _deliver(self, message: wire.WorkerMessage) -> None:
        now = self.clock.now
        for router in self.routers:
            fleet = router.fleet
            fleet.apply(message, now)
            while fleet.snapshots.has_work and (fetches := fleet.snapshots.due(now)):
                for fetch in fetches:
                    fleet.snapshots.on_reply(
                        fetch, self.workers[fetch.worker_id].snapshot(fetch.payload), now
                    )
                while fleet.sweep():
                    pass

    def _deliver_share(self, payload: bytes) -> None:
        for router in self.routers:
            router.on_replica_message(payload, self.clock.now)

    def _tick(self) -> bool:
        for router in self.routers:
            router.tick(self.clock.now)
            self.share_load(router)
        return True
