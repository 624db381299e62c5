"""What users and other releases depend on, as plain data, read from whichever kvroute is imported.

The last release wrote its own into `tests/compatibility/released/`.
"""

import inspect
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import click
import msgspec
import yaml

from kvroute.main import COMMANDS, load_command
from kvroute_common import wire
from kvroute_common.status import PoolStatus
from kvroute_common.subjects import Subjects
from kvroute_router.routing.state.replicas import RouterShare
from support.routed_models import manifests, model

MESSAGES = {
    "worker": wire.WorkerMessage,
    "snapshot_request": wire.SnapshotRequest,
    "snapshot_reply": wire.SnapshotReply,
    "share": RouterShare,
    "status": PoolStatus,
}
PUBLIC_MODULES = (
    "kvroute_bench.traces",
    "kvroute_common.bus",
    "kvroute_common.hashing",
    "kvroute_router.index",
    "kvroute_router.prompts",
    "kvroute_router.routing.candidates",
    "kvroute_router.routing.policies",
)


def flags():
    """Each command's flags, with the values that each takes: a list of choices, or a type."""

    def takes(option):
        if isinstance(option.type, click.Choice):
            return list(option.type.choices)
        return "nothing" if option.is_flag else "a value"

    return {
        name: {
            flag: takes(option)
            for option in load_command(name).params
            if isinstance(option, click.Option)
            for flag in option.opts + option.secondary_opts
        }
        for name in COMMANDS
    }


def metrics(root):
    """Each metric's type and labels, from the reference that is generated from the code."""
    [page] = (root / "docs").rglob("metrics.md")
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \| (.*?) ?\|", page.read_text(), re.MULTILINE)
    return {name: [kind, *filter(None, labels.split(", "))] for name, kind, labels in rows}


def python_names(wanted=None):
    """What each public module offers, or those of `wanted`, with its arguments and members."""

    def signature(value):
        every = inspect.signature(value).parameters.values()
        by_name = {each.name: [] for each in every if each.kind is each.KEYWORD_ONLY}
        return by_name | {"in order": [each.name for each in every if each.name not in by_name]}

    def arguments(value):
        if inspect.isfunction(value):
            return signature(value)
        if not inspect.isclass(value):
            return []
        own = (
            name for base in value.__mro__ if "kvroute" in base.__module__ for name in vars(base)
        )
        members = {name: [] for name in own if name[0] != "_"}
        # Users make none of these: they only read them.
        if (
            issubclass(value, Enum | Exception)
            or inspect.isabstract(value)
            or value.__name__ == "Candidates"
        ):
            return members
        return members | {"()": signature(value)}

    found = {}
    for module in map(import_module, PUBLIC_MODULES):
        own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module and n[0] != "_"]
        names = wanted[module.__name__] if wanted else getattr(module, "__all__", own)
        values = {name: getattr(module, name) for name in names if hasattr(module, name)}
        found[module.__name__] = {name: arguments(value) for name, value in values.items()}
    return found


def subjects():
    pool = Subjects("team_a.b")
    return [pool.worker("w.1"), pool.snapshot("w.1"), pool.roll_call, pool.routers]


def schemas(root):
    crd = yaml.safe_load((root / "crds/routedmodels.yaml").read_text())
    values = msgspec.json.decode((root / "charts/kvroute/values.schema.json").read_bytes())
    found = {
        "crd": crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
        "chart": values,
        **{name: msgspec.json.schema(kind) for name, kind in MESSAGES.items()},
    }
    return {name: _bare(schema, schema.get("$defs", {})) for name, schema in found.items()}


def _bare(schema, definitions):
    """The schema with its references followed, and without its prose."""
    if isinstance(schema, list | tuple):
        return [_bare(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _bare(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    prose = ("description", "title", "$defs", "discriminator", "x-kubernetes-validations")
    return {
        key: {name: _bare(each, definitions) for name, each in value.items()}
        if key == "properties"
        else _bare(value, definitions)
        for key, value in schema.items()
        if key not in prose
    }


def workers(spec):
    """By Deployment, all that must stay equal for its pods to be left running."""
    found = {}
    for (kind, name), manifest in manifests(model(**spec)).items():
        if kind == "Deployment":
            record = manifest["metadata"].get("annotations", {}).get("kvroute.dev/worker-spec")
            found[name] = {"selector": manifest["spec"]["selector"], "hash": record}
    return found


def example_specs(root):
    paths = sorted(Path(root, "examples").glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_text())["spec"] for path in paths}
