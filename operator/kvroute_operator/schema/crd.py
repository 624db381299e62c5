"""The CustomResourceDefinitions, from the spec and status classes."""

from typing import Annotated

import msgspec

from kvroute_operator.endpoint_spec import EndpointSpec
from kvroute_operator.kinds import ENDPOINT, MODEL, Kind
from kvroute_operator.schema.fields import Fields, about, rules
from kvroute_operator.schema.rules import NEEDS_POLICIES, SPEC_RULES
from kvroute_operator.spec import Object, Spec
from kvroute_operator.status import Status

QUANTITY: Object = {
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "x-kubernetes-int-or-string": True,
    "pattern": r"^(\d+(\.\d*)?|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$",
}
COLUMNS = [
    ("Model", "string", ".spec.model"),
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
    ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason'),
    ("Workers", "integer", ".status.readyReplicas"),
    ("Hit rate", "string", ".status.hitRate"),
    ("Rollout", "string", '.status.conditions[?(@.type=="RolledOut")].reason'),
    ("Routing", "string", '.status.conditions[?(@.type=="CacheRouting")].reason'),
    ("Age", "date", ".metadata.creationTimestamp"),
]
ENDPOINT_COLUMNS = [
    ("URL", "string", ".status.url"),
    *(column for column in COLUMNS if column[0] in ("Ready", "Reason", "Rollout", "Age")),
]
# GitOps tools would take an object with no status for one that is done.
NOT_YET_OBSERVED = {"observedGeneration": -1}
ENDPOINT_STATUS = ("observedGeneration", "url", "router", "natsSecretUid", "conditions")


class ModelEndpoint(Fields, frozen=True):
    spec: Annotated[
        EndpointSpec, about("The routers, and the names that they add."), rules(NEEDS_POLICIES)
    ] = EndpointSpec()
    status: Annotated[Status | None, about("What the operator last saw.")] = None


class RoutedModel(Fields, frozen=True):
    spec: Annotated[Spec, about("What to serve, and how."), SPEC_RULES]
    status: Annotated[Status | None, about("What the operator last saw.")] = None


def _structural(node: Object, definitions: Object, with_defaults: bool) -> Object:
    """JSON Schema as Kubernetes wants it: no references, no nulls, and a type on every node."""
    node = dict(node)
    if "anyOf" in node:
        choices = [each for each in node.pop("anyOf") if each.get("type") != "null"]
        node = (QUANTITY if len(choices) > 1 else choices[0]) | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    if "enum" in node:
        node["type"] = "string"
    if node.get("type") == "object" and not {"properties", "additionalProperties"} & set(node):
        node["x-kubernetes-preserve-unknown-fields"] = True
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], definitions, with_defaults)
    if "properties" in node:
        parts = {
            name: _structural(part, definitions, with_defaults and name != "status")
            for name, part in node["properties"].items()
        }
        for name, part in node["properties"].items():
            # An optional object that is never None: the API server fills in its own defaults.
            if "$ref" in part and name not in node["required"]:
                parts[name]["default"] = {}
        node["properties"] = parts
    if not with_defaults:
        node.pop("default", None)
    return {key: value for key, value in node.items() if key != "title" and value not in (None, [])}


def _make_unique(items: Object, key: str) -> None:
    items |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def schema() -> Object:
    (root,), definitions = msgspec.json.schema_components([RoutedModel])
    result = _structural(root, definitions, with_defaults=True)
    spec, status = (result["properties"][part]["properties"] for part in ("spec", "status"))
    _make_unique(spec["adapters"], "name")
    _make_unique(status["conditions"], "type")
    result["properties"]["status"]["default"] = NOT_YET_OBSERVED
    return result | {"description": "A model served by engines behind cache-aware routers."}


def endpoint_schema() -> Object:
    (root,), definitions = msgspec.json.schema_components([ModelEndpoint])
    result = _structural(root, definitions, with_defaults=True)
    spec, status = (result["properties"][part] for part in ("spec", "status"))
    routes, router = spec["properties"]["routes"], spec["properties"]["router"]["properties"]
    _make_unique(routes, "name")
    _make_unique(routes["items"]["properties"]["backends"], "model")
    # Each model sets these for itself, and only a model has a picker.
    del router["policy"], router["holdSeconds"]
    del spec["properties"]["allowFrom"]["properties"]["engines"]
    gateway = spec["properties"]["gateway"]["properties"]
    del gateway["mode"], gateway["proxyNamespaces"]
    of_model = schema()["properties"]["status"]["properties"]
    status["properties"] = {name: of_model[name] for name in ENDPOINT_STATUS}
    status["default"] = NOT_YET_OBSERVED
    return result | {"description": "One URL, and one set of routers, for many RoutedModels."}


def definition() -> Object:
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return _definition(MODEL, "rmodel", schema(), COLUMNS, scale=scale)


def endpoint_definition() -> Object:
    return _definition(ENDPOINT, "mendpoint", endpoint_schema(), ENDPOINT_COLUMNS)


def _definition(
    kind: Kind,
    short_name: str,
    fields: Object,
    columns: list[tuple[str, str, str]],
    **subresources: Object,
) -> Object:
    group, version = kind.api_version.split("/")
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": [
            {"name": name, "type": typed, "jsonPath": path} for name, typed, path in columns
        ],
        "schema": {"openAPIV3Schema": fields},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "shortNames": [short_name],
            },
            "versions": [served],
        },
    }
