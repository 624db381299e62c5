"""The watched objects, grouped by the model that they belong to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from kvroute_operator.kinds import DEPLOYMENT, MODEL, POD, Kind
from kvroute_operator.manifests.model import MODEL_LABEL, label_value
from kvroute_operator.planning.drift import owned_fields
from kvroute_operator.spec import Object

_METADATA = (
    *("name", "namespace", "uid", "resourceVersion", "generation", "deletionTimestamp"),
    *("labels", "annotations", "ownerReferences"),
)


class Key(NamedTuple):
    """A model. `label` is its name, shortened if need be."""

    namespace: str
    label: str


class Entry(NamedTuple):
    version: int
    # JSON takes a tenth of the memory that its dictionaries would.
    encoded: bytes


def version_of(live: Object) -> int:
    return int(live["metadata"]["resourceVersion"])


def key_of(kind: Kind, live: Object) -> Key:
    metadata = live["metadata"]
    if kind == MODEL:
        return Key(metadata["namespace"], label_value(metadata["name"]))
    return Key(metadata["namespace"], metadata.get("labels", {}).get(MODEL_LABEL, ""))


def trimmed(kind: Kind, live: Object) -> Object:
    """Only what plans read."""
    metadata = {name: live["metadata"][name] for name in _METADATA if name in live["metadata"]}
    spec = live.get("spec", {})
    if kind == POD:
        metadata.pop("annotations", None)
        spec = {"volumes": [dict.fromkeys(volume) for volume in spec.get("volumes", ())]}
    elif kind != MODEL:
        metadata["managedFields"] = owned_fields(live)
        if kind == DEPLOYMENT:
            template = {"metadata": {"labels": spec["template"]["metadata"]["labels"]}}
            spec = {"replicas": spec["replicas"], "template": template}
    return {"kind": kind.name, "metadata": metadata, "spec": spec, "status": live.get("status", {})}


class Store:
    """Fed by watches, by listings and by the answers to our own writes. The newest version wins."""

    def __init__(self) -> None:
        self._entries: defaultdict[Kind, dict[Key, dict[str, Entry]]] = defaultdict(dict)
        # The version at which each object went, kept until a listing from after that has come.
        self._removed: defaultdict[Kind, dict[tuple[Key, str], int]] = defaultdict(dict)

    def models(self) -> list[Key]:
        return list(self._entries[MODEL])

    def objects(self, kind: Kind, key: Key) -> list[Object]:
        entries = self._entries[kind].get(key, {}).values()
        return [msgspec.json.decode(entry.encoded) for entry in entries]

    def put(self, kind: Kind, live: Object) -> bool:
        """Whether it was news."""
        key, name, version = key_of(kind, live), live["metadata"]["name"], version_of(live)
        if self._removed[kind].get((key, name), -1) >= version:
            return False
        entries = self._entries[kind].setdefault(key, {})
        if name in entries and entries[name].version >= version:
            return False
        entries[name] = Entry(version, msgspec.json.encode(trimmed(kind, live)))
        return True

    def remove(self, kind: Kind, key: Key, name: str, version: int) -> bool:
        """Removes the object unless it is newer than `version`, and says whether it did."""
        removed, entries = self._removed[kind], self._entries[kind].get(key, {})
        removed[key, name] = max(version, removed.get((key, name), 0))
        if name not in entries or entries[name].version > version:
            return False
        del entries[name]
        if not entries:
            del self._entries[kind][key]
        return True

    def replace(self, kind: Kind, listed: Iterable[Object], version: int) -> set[Key]:
        """Takes a whole listing, and returns the models that it changes."""
        gone = {(key, name) for key, entries in self._entries[kind].items() for name in entries}
        changed = set()
        for live in listed:
            key = key_of(kind, live)
            gone.discard((key, live["metadata"]["name"]))
            if self.put(kind, live):
                changed.add(key)
        self._removed[kind] = {each: at for each, at in self._removed[kind].items() if at > version}
        return changed | {key for key, name in gone if self.remove(kind, key, name, version)}
