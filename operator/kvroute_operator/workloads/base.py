"""What planning needs from anything that runs workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvroute_common.wire import Role
from kvroute_operator.manifests import network
from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.spec import Object
from kvroute_operator.workloads.live import Live, Progress, Ref


@dataclass
class Changes:
    """Any child of the model that a plan neither makes nor keeps is deleted."""

    manifests: list[Object] = field(default_factory=list)
    # By pod. To be set before the manifests are applied; the lowest is removed first.
    deletion_costs: dict[str, int] = field(default_factory=dict)
    # Left as they are, while they serve an earlier spec.
    kept: list[Ref] = field(default_factory=list)


@dataclass(frozen=True)
class Workload(ABC):
    """One group's workers in the cluster. It counts workers, however many pods each one has."""

    group: WorkerGroup
    live: Live

    @property
    @abstractmethod
    def role(self) -> Role | None:
        """The role that its newest workers were given. None until it has been made."""

    @abstractmethod
    def progress(self) -> Progress: ...

    @abstractmethod
    def changes(self, replicas: int, coldest: Sequence[str] | None) -> Changes:
        """`coldest` ranks the ready workers for removal, if any router has reported."""

    def own_children(self) -> list[Ref]:
        """Those that another kind of workload would not make in its place."""
        return []

    def _surroundings(self) -> list[Object]:
        """What pods of our own need beside them."""
        model, name = self.group.model, self.group.name
        return [*network.guards(model, name), network.pool_service(model, name)]
