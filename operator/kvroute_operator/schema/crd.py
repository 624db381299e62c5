"""The CustomResourceDefinition, from the spec and status classes."""

from typing import Annotated, Any

import msgspec

from kvroute_operator.engines import LAUNCHERS
from kvroute_operator.kinds import MODEL
from kvroute_operator.schema.fields import Fields, about, validations
from kvroute_operator.spec import SPEC_RULES, Object, Spec
from kvroute_operator.status import Status

QUANTITY = {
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
    ("Age", "date", ".metadata.creationTimestamp"),
]


class RoutedModel(Fields, frozen=True):
    spec: Annotated[Spec, about("What to serve, and how."), SPEC_RULES]
    status: Annotated[Status | None, about("What the operator last saw.")] = None


def _structural(node: Object, definitions: Object, with_defaults: bool) -> Object:
    """JSON Schema as Kubernetes wants it: no references, no nulls, and a type on every node."""
    node = dict(node)
    if "anyOf" in node:
        choices = [each for each in node.pop("anyOf") if each.get("type") != "null"]
        if len(choices) > 1:
            return QUANTITY
        node = choices[0] | node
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


def schema() -> Object:
    (root,), definitions = msgspec.json.schema_components([RoutedModel])
    result = _structural(root, definitions, with_defaults=True)
    engine_rules = (rule for engine in LAUNCHERS.values() for rule in engine.rules)
    checks = result["properties"]["spec"]["x-kubernetes-validations"] + validations(*engine_rules)
    result["properties"]["spec"]["x-kubernetes-validations"] = checks
    spec, status = (result["properties"][part]["properties"] for part in ("spec", "status"))
    for items, key in ((spec["adapters"], "name"), (status["conditions"], "type")):
        items |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return result | {"description": "A model served by engines behind cache-aware routers."}


def definition() -> Object:
    group, version = MODEL.api_version.split("/")
    served: dict[str, Any] = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{MODEL.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {
                "kind": MODEL.name,
                "plural": MODEL.plural,
                "singular": MODEL.name.lower(),
                "shortNames": ["rmodel"],
            },
            "versions": [served],
        },
    }
