"""Workers of one pod each, in a Deployment."""

from collections.abc import Sequence

from kvroute_common.wire import Role
from kvroute_operator.kinds import DEPLOYMENT
from kvroute_operator.manifests.worker import worker_deployment
from kvroute_operator.workloads.base import Changes, Workload
from kvroute_operator.workloads.live import Progress, Ref, is_ending, role_of


class DeploymentWorkload(Workload):
    @property
    def role(self) -> Role | None:
        deployment = self.live.deployment(self.group.name)
        return role_of(deployment["spec"]["template"]) if deployment else None

    def own_children(self) -> list[Ref]:
        return [Ref(DEPLOYMENT.name, self.group.model.part_name(self.group.name))]

    def progress(self) -> Progress:
        return Progress.of(self.live.deployment(self.group.name))

    def changes(self, replicas: int, coldest: Sequence[str] | None) -> Changes:
        group, live = self.group, self.live
        deployment = worker_deployment(
            group.model, group.role, replicas, live.deployment(group.name)
        )
        changes = Changes([*self._surroundings(), deployment])
        if 0 < replicas < self.progress().desired and coldest is not None:
            ranks = {worker: rank for rank, worker in enumerate(coldest, 1)}
            names = [pod["metadata"]["name"] for pod in live.pods(group.name) if not is_ending(pod)]
            changes.deletion_costs = {name: ranks.get(name, 0) for name in names}
        return changes
