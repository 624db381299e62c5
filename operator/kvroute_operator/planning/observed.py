"""What the operator knows about one model's children."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvroute_operator.manifests.group import GroupName, WorkerGroup
from kvroute_operator.manifests.model import Part
from kvroute_operator.spec import Object
from kvroute_operator.workloads import workload_for
from kvroute_operator.workloads.base import Workload
from kvroute_operator.workloads.live import Live, Progress, Ref, condition, is_ending, role_of

__all__ = ["Observed", "Progress", "Ref", "condition", "is_ending", "role_of"]


@dataclass(frozen=True)
class Observed(Live):
    # By pod: why the kubelet cannot mount one of its volumes.
    mount_failures: Mapping[str, str] = field(default_factory=dict)
    # The children of the model's endpoint, whose routers and bus count as the model's.
    endpoint: Live | None = None
    # Those whose CRDs are not installed.
    unserved_kinds: frozenset[str] = frozenset()

    def deployment(self, part: Part) -> Object | None:
        return super().deployment(part) or (
            self.endpoint.deployment(part) if self.endpoint else None
        )

    def pods(self, part: Part) -> list[Object]:
        return super().pods(part) + (self.endpoint.pods(part) if self.endpoint else [])

    def workload(self, name: GroupName) -> Workload:
        """For reading what is there. A plan gives the main pool its role."""
        group = WorkerGroup.of(self.model, "prefill" if name == "prefill" else "both")
        return workload_for(group, self)

    def progress(self, part: Part) -> Progress:
        if part == "worker" or part == "prefill":
            return self.workload(part).progress()
        return Progress.of(self.deployment(part))

    @property
    def serving_routers(self) -> list[str]:
        return [
            pod["metadata"]["name"]
            for pod in self.pods("router")
            if condition(pod, "Ready").get("status") == "True" and not is_ending(pod)
        ]

    @property
    def all_routers_asked(self) -> bool:
        return all(name in self.reports for name in self.serving_routers)

    @property
    def all_routers_answered(self) -> bool:
        serving = self.serving_routers
        return bool(serving) and all(self.reports.get(name) for name in serving)
