"""A RoutedModel's identity, and the names, labels and ownership of its children."""

import hashlib
import re
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec

from kvroute_operator.engines import IN_POD
from kvroute_operator.kinds import MODEL, Kind
from kvroute_operator.spec import Object, Spec

MODEL_LABEL = "kvroute.dev/model"
ENDPOINT_LABEL = "kvroute.dev/endpoint"
# On what belongs to a model that is on an endpoint.
SERVED_BY_LABEL = "kvroute.dev/served-by"
POOL_LABEL = "kvroute.dev/pool"
ROLE_LABEL = "kvroute.dev/role"
# On the pods of a worker that spans nodes: its name, and their place in it.
WORKER_LABEL = "kvroute.dev/worker"
NODE_RANK_LABEL = "kvroute.dev/node-rank"
COMPONENT_LABEL = "app.kubernetes.io/component"
# On a pod: a hash of its owner's ConfigMap.
CONFIG_ANNOTATION = "kvroute.dev/config"
MAX_NAME_LENGTH = 63

# What a child belongs to: a group of workers, the routers, the bus, or what watches a user's pods.
Part = Literal[
    "worker", "prefill", "router", "nats", "watcher", "worker-follower", "prefill-follower"
]
FOLLOWERS: dict[Part, Part] = {"worker": "worker-follower", "prefill": "prefill-follower"}
Mesh = Literal["none", "sidecar", "ambient"]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def _shortened(text: str, original: str, room: int) -> str:
    return f"{text[: room - 9].rstrip('-.')}-{digest(original)[:8]}"


def label_value(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else _shortened(name, name, MAX_NAME_LENGTH)


def owner_label(kind: Kind, name: str) -> str:
    """The value of MODEL_LABEL on an owner's children. No model's name has an underscore."""
    return label_value(name if kind == MODEL else f"endpoint_{name}")


def pool_name(namespace: str, name: str) -> str:
    return f"{namespace}_{name}"


def child_name(name: str, suffix: str = "") -> str:
    """Valid for a Service, the strictest kind. A name that has to change gains a hash."""
    room = MAX_NAME_LENGTH - len(suffix)
    if len(name) <= room and re.fullmatch(r"[a-z][-a-z0-9]*", name):
        return name + suffix
    lettered = name if name[0].isalpha() else f"m{name}"
    return _shortened(lettered.replace(".", "-"), name, room) + suffix


@dataclass(frozen=True)
class Settings:
    """The operator's own choices, the same for every model."""

    image: str
    nats_image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    # Their pods may reach the admin and metrics ports, as may the model's own namespace.
    admin_namespaces: tuple[str, ...] = ()
    # The cluster gives each pod its user id, as OpenShift does.
    arbitrary_user: bool = False
    mesh: Mesh = "none"


@dataclass(frozen=True)
class Model:
    kind: ClassVar[Kind] = MODEL
    namespace: str
    name: str
    uid: str
    spec: Spec
    settings: Settings
    # A new password reaches the pods only by restarting them, so their templates carry this.
    nats_secret_uid: str = ""
    # What `spec.endpoint` names.
    endpoint: "Model | None" = None

    @property
    def front(self) -> "Model":
        """Whose routers and bus serve this model."""
        return self.endpoint or self

    @property
    def label(self) -> str:
        return owner_label(self.kind, self.name)

    @property
    def publishers(self) -> dict[str, str]:
        """Selects the pods that publish on this owner's bus."""
        return self.component("watcher" if self.spec.existing else "worker")

    @property
    def engine_port(self) -> int:
        return self.spec.existing.port if self.spec.existing else IN_POD.port

    @property
    def has_picker(self) -> bool:
        return self.spec.gateway is not None and self.spec.gateway.mode == "picker"

    @property
    def pool_name(self) -> str:
        return pool_name(self.namespace, self.name)

    @property
    def config_map_name(self) -> str:
        return child_name(self.name, "-adapters" if self.kind == MODEL else "-models")

    @property
    def service_name(self) -> str:
        return child_name(self.name)

    @property
    def secret_name(self) -> str:
        """The operator cannot see who owns a Secret, so the name is one that no other has."""
        return child_name(self.name, f"-nats-{self.uid[:8]}")

    def part_name(self, part: Part) -> str:
        return child_name(self.name, f"-{part}")

    def host(self, part: Part) -> str:
        return f"{self.part_name(part)}.{self.namespace}.svc"

    def component(self, component: str) -> dict[str, str]:
        return {MODEL_LABEL: self.label, COMPONENT_LABEL: component}

    def selector(self, part: Part) -> dict[str, str]:
        if part in ("router", "nats", "watcher"):
            return self.component(part)
        return self.component("worker") | {POOL_LABEL: "main" if part == "worker" else part}

    def labels(self, part: Part) -> dict[str, str]:
        return self.selector(part) | {
            **(self.endpoint.publishers if self.endpoint else {}),
            "app.kubernetes.io/name": "kvroute",
            "app.kubernetes.io/managed-by": "kvroute",
        }

    @property
    def reference(self) -> Object:
        return {
            "apiVersion": self.kind.api_version,
            "kind": self.kind.name,
            "name": self.name,
            "uid": self.uid,
        }

    def child(self, kind: Kind, part: Part, name: str | None = None, **body: object) -> Object:
        metadata = {
            "name": name or self.part_name(part),
            "namespace": self.namespace,
            "labels": self.labels(part),
            "ownerReferences": [self.reference | {"controller": True}],
        }
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **body}

    def owns(self, live: Object) -> bool:
        owners = live["metadata"].get("ownerReferences", ())
        return any(owner["uid"] == self.uid for owner in owners)
