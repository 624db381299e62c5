"""Workers that are the user's own pods. We list them in DNS and follow them, and nothing more."""

from collections.abc import Sequence

from kvroute_common.wire import Role
from kvroute_operator.manifests.existing import existing_manifests
from kvroute_operator.workloads.base import Changes, Workload
from kvroute_operator.workloads.live import Progress


class ExistingWorkload(Workload):
    @property
    def role(self) -> Role | None:
        return "both" if self.live.deployment("watcher") else None

    def progress(self) -> Progress:
        """The operator cannot see these pods, so it counts what a router has found."""
        found = max((report.workers for report in self.live.routers), key=len, default=())
        staying = [worker for worker in found if worker.state != "draining"]
        ready = sum(worker.state == "ready" for worker in staying)
        return Progress(max(1, len(staying)), len(staying), len(staying), ready, current=True)

    def changes(self, replicas: int, coldest: Sequence[str] | None) -> Changes:
        return Changes(existing_manifests(self.group.model))
