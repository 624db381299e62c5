"""A model's children and pods, as the API server last gave them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from kvroute_common.status import PoolStatus
from kvroute_common.wire import Role
from kvroute_operator.kinds import DEPLOYMENT
from kvroute_operator.manifests.model import ROLE_LABEL, Model, Part
from kvroute_operator.spec import Object


class Ref(NamedTuple):
    kind: str
    name: str

    @classmethod
    def of(cls, manifest: Object) -> "Ref":
        return cls(manifest["kind"], manifest["metadata"]["name"])


def condition(live: Object, kind: str) -> Object:
    conditions = live.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def is_ending(live: Object) -> bool:
    return "deletionTimestamp" in live["metadata"]


def role_of(pod_or_template: Object) -> Role:
    return cast(Role, pod_or_template["metadata"].get("labels", {}).get(ROLE_LABEL, "both"))


class Progress(NamedTuple):
    """A workload's counts. One that does not exist has zeros, and is not current."""

    desired: int = 0
    replicas: int = 0
    updated: int = 0
    ready: int = 0
    # Whether the counts describe its latest spec.
    current: bool = False
    stalled: bool = False
    # Those that have been ready for long enough to take an old one's place.
    available: int = 0

    @classmethod
    def of(cls, deployment: Object | None) -> "Progress":
        if deployment is None:
            return cls()
        status = deployment.get("status", {})
        current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        overdue = condition(deployment, "Progressing").get("reason") == "ProgressDeadlineExceeded"
        return cls(
            desired=deployment["spec"]["replicas"],
            replicas=status.get("replicas", 0),
            updated=status.get("updatedReplicas", 0),
            ready=status.get("readyReplicas", 0),
            current=current,
            stalled=current and overdue,
            available=status.get("availableReplicas", 0),
        )

    @property
    def has_old_pods(self) -> bool:
        return self.updated < self.replicas

    @property
    def complete(self) -> bool:
        return self.current and self.desired == self.replicas == self.updated == self.ready


@dataclass(frozen=True)
class Live:
    model: Model
    children: Mapping[Ref, Object] = field(default_factory=dict)
    all_pods: Sequence[Object] = ()
    # By router pod. None: it did not answer. Absent: it has not been asked yet.
    reports: Mapping[str, PoolStatus | None] = field(default_factory=dict)

    @property
    def routers(self) -> list[PoolStatus]:
        return [report for report in self.reports.values() if report is not None]

    def deployment(self, part: Part) -> Object | None:
        return self.children.get(Ref(DEPLOYMENT.name, self.model.part_name(part)))

    def labelled(self, part: Part) -> list[Object]:
        """Its children, of every kind."""
        wanted = self.model.selector(part).items()
        children = self.children.values()
        return [each for each in children if wanted <= each["metadata"].get("labels", {}).items()]

    def pods(self, part: Part) -> list[Object]:
        """Those that are running or about to, with those that are draining."""
        wanted = self.model.selector(part).items()
        return [
            pod
            for pod in self.all_pods
            if wanted <= pod["metadata"]["labels"].items()
            and pod["status"].get("phase") not in ("Succeeded", "Failed")
        ]
