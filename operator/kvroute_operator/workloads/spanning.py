"""Workers of several pods each, which start, fail, roll and scale as one.

The pods of a worker never change. A new spec, or the loss of one pod, makes a worker with a new
name. The followers' Service holds the pool's record, as a Deployment does for workers of one pod.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from kvroute_common.wire import Role
from kvroute_operator.kinds import BUDGET, DEPLOYMENT, SERVICE
from kvroute_operator.manifests import nodes
from kvroute_operator.manifests.model import (
    FOLLOWERS,
    NODE_RANK_LABEL,
    ROLE_LABEL,
    WORKER_LABEL,
    digest,
)
from kvroute_operator.manifests.worker import current_template
from kvroute_operator.merge import merged
from kvroute_operator.spec import Object
from kvroute_operator.workloads.base import Changes, Workload
from kvroute_operator.workloads.live import Progress, Ref, condition, is_ending

REPLICAS_ANNOTATION = "kvroute.dev/replicas"
REVISION_ANNOTATION = "kvroute.dev/revision"
# On a worker's children, once it has served: which engine processes it served with.
FORMED_ANNOTATION = "kvroute.dev/formed"


def _annotation(live: Object | None, key: str) -> str:
    return str(live["metadata"].get("annotations", {}).get(key, "")) if live else ""


def _rank(live: Object) -> str | None:
    return cast(str | None, live["metadata"]["labels"].get(NODE_RANK_LABEL))


def _process(pod: Object) -> object:
    """Changes when the pod's engine ends or starts. A new form would replace every worker."""
    statuses = pod["status"].get("containerStatuses", ())
    engine: Object = next((each for each in statuses if each["name"] == "engine"), {})
    return pod["metadata"]["name"], engine.get("restartCount"), list(engine.get("state", ()))


@dataclass
class Worker:
    """What the cluster has of one worker."""

    name: str
    children: list[Object] = field(default_factory=list)
    pods: list[Object] = field(default_factory=list)

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def deployments(self) -> list[Object]:
        return [each for each in self.children if each["kind"] == DEPLOYMENT.name]

    def noted(self, key: str) -> str:
        return max((_annotation(each, key) for each in self.children), default="")

    @property
    def processes(self) -> str:
        return digest(sorted(map(digest, map(_process, self.pods))))

    @property
    def is_broken(self) -> bool:
        """Until it has served, a crashed engine is left to the kubelet, and keeps its downloads."""
        ranks = [each["spec"]["template"] for each in self.deployments]
        is_orphaned = not {_rank(pod) for pod in self.pods} <= set(map(_rank, ranks))
        has_changed = self.noted(FORMED_ANNOTATION) not in ("", self.processes)
        return is_orphaned or has_changed or any(map(is_ending, self.pods))

    @property
    def is_ready(self) -> bool:
        ready = [pod for pod in self.pods if condition(pod, "Ready").get("status") == "True"]
        return not self.is_broken and len(ready) == len(self.deployments) > 1

    @property
    def is_available(self) -> bool:
        """Ready for long enough that the routers know it."""
        return self.is_ready and all(Progress.of(each).available for each in self.deployments)


class SpanningWorkload(Workload):
    @property
    def _record(self) -> Object | None:
        name = self.group.model.part_name(FOLLOWERS[self.group.name])
        return self.live.children.get(Ref(SERVICE.name, name))

    def _owned(self) -> list[Object]:
        leaders, followers = self.live.labelled(self.group.name), self._of_followers()
        return [
            *(each for each in leaders if WORKER_LABEL in each["metadata"]["labels"]),
            *followers,
        ]

    def _of_followers(self) -> list[Object]:
        return self.live.labelled(FOLLOWERS[self.group.name])

    def _workers(self) -> list[Worker]:
        """With those that have only draining pods left."""
        children, pods = defaultdict(list), defaultdict(list)
        for each in self._owned():
            children[each["metadata"]["labels"].get(WORKER_LABEL)].append(each)
        for pod in self.live.pods(self.group.name) + self.live.pods(FOLLOWERS[self.group.name]):
            pods[pod["metadata"]["labels"].get(WORKER_LABEL)].append(pod)
        names = sorted(filter(None, {*children, *pods}))
        return [Worker(name, children[name], pods[name]) for name in names]

    @property
    def role(self) -> Role | None:
        return cast(Role, _annotation(self._record, ROLE_LABEL)) or None

    def own_children(self) -> list[Ref]:
        return [Ref.of(each) for each in self._owned()]

    def progress(self) -> Progress:
        if self._record is None:
            return Progress()
        workers = [worker for worker in self._workers() if worker.deployments]
        revision = _annotation(self._record, REVISION_ANNOTATION)
        updated = [worker for worker in workers if worker.noted(REVISION_ANNOTATION) == revision]
        return Progress(
            desired=int(_annotation(self._record, REPLICAS_ANNOTATION) or 0),
            replicas=len(workers),
            updated=len(updated),
            ready=sum(worker.is_ready for worker in workers),
            current=True,
            stalled=any(Progress.of(d).stalled for each in updated for d in each.deployments),
            available=sum(worker.is_available for worker in workers),
        )

    def _survivors(
        self, replicas: int, revision: str, coldest: Sequence[str]
    ) -> tuple[list[Worker], list[Worker]]:
        """The new workers that stay, and the old ones that are still needed."""

        def worth(worker: Worker) -> tuple[bool, int, int]:
            names = {pod["metadata"]["name"] for pod in worker.pods}
            warmth = next((rank for rank, name in enumerate(coldest, 1) if name in names), 0)
            return worker.is_ready, warmth, -worker.number

        intact = [each for each in self._workers() if each.children and not each.is_broken]
        intact.sort(key=worth, reverse=True)
        new = [each for each in intact if each.noted(REVISION_ANNOTATION) == revision][:replicas]
        old = [each for each in intact if each.noted(REVISION_ANNOTATION) != revision]
        must_serve = replicas if self.group.model.spec.rollout.max_surge else replicas - 1
        lacking = max(0, must_serve - sum(each.is_available for each in new))
        return new, [each for each in old if each.is_ready][:lacking]

    def changes(self, replicas: int, coldest: Sequence[str] | None) -> Changes:
        group = self.group
        recorded, record = current_template(group, self._record, nodes.templates)
        revision = digest(recorded)
        new, old = self._survivors(replicas, revision, coldest or ())
        # A name is not used again while its pods drain.
        first = max((each.number for each in self._workers()), default=0) + 1
        room = min(replicas, replicas + group.model.spec.rollout.max_surge - len(old)) - len(new)
        new += [Worker(nodes.worker_name(group, first + count)) for count in range(room)]

        *policies, service = nodes.surroundings(group)
        service["metadata"]["annotations"] = record | {
            ROLE_LABEL: group.role,
            REPLICAS_ANNOTATION: str(replicas),
            REVISION_ANNOTATION: revision,
        }
        around = [each for each in self._surroundings() if each["kind"] != BUDGET.name]
        manifests = [*around, nodes.disruption_budget(group), *policies, service]
        for worker in new:
            formed = worker.processes if worker.is_ready else worker.noted(FORMED_ANNOTATION)
            notes = {REVISION_ANNOTATION: revision, FORMED_ANNOTATION: formed}
            own = {"metadata": {"labels": {WORKER_LABEL: worker.name}, "annotations": notes}}
            made = nodes.worker_manifests(group, recorded, worker.name)
            manifests += [merged(each, own) for each in made]
        return Changes(manifests, kept=[Ref.of(child) for each in old for child in each.children])
