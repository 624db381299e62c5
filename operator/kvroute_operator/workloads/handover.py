"""A pool on its way from one kind of workload to another."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvroute_common.wire import Role
from kvroute_operator.workloads.base import Changes, Workload
from kvroute_operator.workloads.live import Progress


@dataclass(frozen=True)
class Handover(Workload):
    """The old workers serve until all new ones do. With no surge allowed, they stop at once."""

    old: Workload
    new: Workload

    @property
    def role(self) -> Role | None:
        return self.new.role or self.old.role

    def progress(self) -> Progress:
        old, new = self.old.progress(), self.new.progress()
        return new._replace(
            desired=new.desired if self.new.role else old.desired,
            replicas=new.replicas + old.replicas,
            ready=new.ready + old.ready,
        )

    def changes(self, replicas: int, coldest: Sequence[str] | None) -> Changes:
        changes = self.new.changes(replicas, coldest)
        if self.group.model.spec.rollout.max_surge and self.new.progress().available < replicas:
            changes.kept += self.old.own_children()
        return changes
