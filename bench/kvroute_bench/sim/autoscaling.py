"""The operator's decisions, carried out on simulated workers."""

from kvroute_bench.sim.cluster import Cluster
from kvroute_bench.sim.scenario import Elasticity
from kvroute_common.wire import Role
from kvroute_operator.scaling.autoscaler import History, Observation, decide
from kvroute_operator.scaling.coldest import coldest_first
from kvroute_router.routing.status import pool_status

# How often the operator reads the routers' status.
POLL_S = 2.0


class SimAutoscaler:
    """Sizes the workers of one role. As in Kubernetes, pods still loading are removed first."""

    def __init__(self, cluster: Cluster, role: Role, elasticity: Elasticity) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self._role = role
        self._elasticity = elasticity
        self._history = History()
        # Oldest first.
        self._serving = [worker for worker in cluster.workers.values() if worker.role == role]
        self._loading: list[object] = []

    def poll(self) -> bool:
        now, elasticity = self._clock.now, self._elasticity
        statuses = [pool_status(router, now) for router in self._cluster.routers]
        size = len(self._serving) + len(self._loading)
        seen = Observation(now, size, statuses, role=self._role)
        wanted, _, self._history = decide(elasticity.autoscaling, self._history, seen)
        for _ in range(wanted - size):
            self._loading.append(pod := object())
            self._cluster.count_gpus(1)
            self._clock.at(now + elasticity.startup_s, self._on_loaded, pod)
        order = coldest_first(statuses) if elasticity.removes == "coldest" else []
        for _ in range(size - wanted):
            self._remove_one(order)
        return True

    def _on_loaded(self, pod: object) -> None:
        if pod in self._loading:
            self._loading.remove(pod)
            self._serving.append(self._cluster.add_worker(self._role))

    def _remove_one(self, order: list[str]) -> None:
        if self._loading:
            self._loading.pop()
            self._cluster.count_gpus(-1)
            return
        ranks = {worker_id: rank for rank, worker_id in enumerate(order, 1)}
        worker = min(reversed(self._serving), key=lambda each: ranks.get(each.id, 0))
        self._serving.remove(worker)
        worker.drain()
