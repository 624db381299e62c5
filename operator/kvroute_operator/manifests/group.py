"""A pool's workers, as the spec describes them."""

from dataclasses import dataclass, replace
from typing import Literal

from msgspec.structs import replace as with_fields

from kvroute_common.wire import Role
from kvroute_operator import engines
from kvroute_operator.manifests.model import FOLLOWERS, Model
from kvroute_operator.spec import EnginePod

# `worker` is the main pool.
GroupName = Literal["worker", "prefill"]


@dataclass(frozen=True)
class WorkerGroup:
    """Workers that are alike. `model.spec.worker` holds this group's own pod fields."""

    model: Model
    name: GroupName
    role: Role

    @classmethod
    def of(cls, model: Model, role: Role) -> "WorkerGroup":
        if role != "prefill":
            return cls(model, "worker", role)
        spec = model.spec
        own = {name: getattr(spec.prefill, name, None) for name in EnginePod.__struct_fields__}
        given = {name: value for name, value in own.items() if value is not None}
        spec = with_fields(spec, worker=with_fields(spec.worker, **given))
        return cls(replace(model, spec=spec), "prefill", role)

    def with_image(self, image: str) -> "WorkerGroup":
        spec = with_fields(self.model.spec, worker=with_fields(self.model.spec.worker, image=image))
        return replace(self, model=replace(self.model, spec=spec))

    @property
    def engine(self) -> engines.Launcher:
        return self.launcher(follows=False)

    def launcher(self, follows: bool) -> engines.Launcher:
        """`$(WORKER_NAME)` is left for the kubelet to fill in."""
        hosts = tuple(
            f"$(WORKER_NAME)-{rank}.{self.model.host(FOLLOWERS[self.name] if rank else self.name)}"
            for rank in range(self.model.spec.worker.nodes or 1)
        )
        return engines.launcher(self.model.spec, self.role, engines.Addresses(hosts=hosts), follows)
