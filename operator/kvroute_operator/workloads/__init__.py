"""The ways in which a group of workers is run: a `Workload` each. No I/O."""

from kvroute_operator.manifests.group import WorkerGroup
from kvroute_operator.workloads.base import Workload
from kvroute_operator.workloads.deployment import DeploymentWorkload
from kvroute_operator.workloads.live import Live


def workload_for(group: WorkerGroup, live: Live) -> Workload:
    return DeploymentWorkload(group, live)
