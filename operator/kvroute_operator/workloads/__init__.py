"""The ways in which a group of workers is run: a `Workload` each. No I/O."""

from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.workloads.base import Workload
from kvroute_operator.workloads.deployment import DeploymentWorkload
from kvroute_operator.workloads.existing import ExistingWorkload
from kvroute_operator.workloads.handover import Handover
from kvroute_operator.workloads.live import Live
from kvroute_operator.workloads.spanning import SpanningWorkload


def workload_for(group: WorkerGroup, live: Live) -> Workload:
    if group.model.spec.existing and group.name == "worker":
        return ExistingWorkload(group, live)
    single, spanning = DeploymentWorkload(group, live), SpanningWorkload(group, live)
    wanted, other = (spanning, single) if group.engine.nodes > 1 else (single, spanning)
    return Handover(group, live, other, wanted) if other.role else wanted
