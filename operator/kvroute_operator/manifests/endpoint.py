"""A ModelEndpoint: routers and a bus like a model's own, shared by the models that name it."""

from dataclasses import dataclass
from typing import ClassVar

from kvroute_operator.endpoint_spec import EndpointSpec, Route
from kvroute_operator.kinds import ENDPOINT, Kind
from kvroute_operator.manifests.model import (
    ENDPOINT_LABEL,
    SERVED_BY_LABEL,
    Model,
    Part,
    Settings,
    label_value,
)
from kvroute_operator.spec import Spec, Worker


@dataclass(frozen=True)
class Endpoint(Model):
    """`spec` is that of a model with these routers and this bus, so one code makes both's."""

    kind: ClassVar[Kind] = ENDPOINT
    routes: tuple[Route, ...] = ()
    members: tuple[Model, ...] = ()

    @classmethod
    def of(
        cls, namespace: str, name: str, uid: str, given: EndpointSpec, settings: Settings
    ) -> "Endpoint":
        shared = set(EndpointSpec.__struct_fields__) & set(Spec.__struct_fields__)
        worker = Worker(
            api_key_secret_ref=given.engine_api_key_secret_ref, drain_seconds=given.drain_seconds
        )
        spec = Spec(model="", worker=worker, **{each: getattr(given, each) for each in shared})
        return cls(namespace, name, uid, spec, settings, routes=given.routes or ())

    @property
    def publishers(self) -> dict[str, str]:
        return {SERVED_BY_LABEL: label_value(self.name)}

    def labels(self, part: Part) -> dict[str, str]:
        return super().labels(part) | {ENDPOINT_LABEL: label_value(self.name)}
