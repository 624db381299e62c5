"""The watched objects, grouped by the model that they belong to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from kvroute_operator.kinds import DEPLOYMENT, ENDPOINT, MODEL, OWNERS, POD, Kind
from kvroute_operator.manifests.model import CONFIG_ANNOTATION, MODEL_LABEL, owner_label
from kvroute_operator.planning.drift import owned_fields
from kvroute_operator.spec import Object

_METADATA = (
    *("name", "namespace", "uid", "resourceVersion", "generation", "deletionTimestamp"),
    *("labels", "annotations", "ownerReferences"),
)


class Key(NamedTuple):
    """A model or an endpoint. `label` is what its children carry in MODEL_LABEL."""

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
    if kind in OWNERS:
        return Key(metadata["namespace"], owner_label(kind, metadata["name"]))
    return Key(metadata["namespace"], metadata.get("labels", {}).get(MODEL_LABEL, ""))


def trimmed(kind: Kind, live: Object) -> Object:
    """Only what plans read."""
    metadata = {name: live["metadata"][name] for name in _METADATA if name in live["metadata"]}
    spec = live.get("spec", {})
    if kind == POD:
        stamp = metadata.get("annotations", {}).get(CONFIG_ANNOTATION)
        metadata["annotations"] = {CONFIG_ANNOTATION: stamp} if stamp else {}
        spec = {"volumes": [dict.fromkeys(volume) for volume in spec.get("volumes", ())]}
    elif kind not in OWNERS:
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
        self._endpoint_of: dict[Key, Key] = {}
        # The names of the optional kinds whose CRDs are not installed.
        self.unserved_kinds: frozenset[str] = frozenset()

    def models(self) -> list[Key]:
        return list(self._entries[MODEL])

    def owners(self) -> list[Key]:
        return [key for kind in OWNERS for key in self._entries[kind]]

    def owner(self, key: Key) -> Object | None:
        return next((live for kind in OWNERS for live in self.objects(kind, key)), None)

    def front(self, key: Key) -> Key:
        """The endpoint that a model names, or else the model."""
        return self._endpoint_of.get(key, key)

    def members(self, endpoint: Key) -> list[Key]:
        return sorted(key for key, named in self._endpoint_of.items() if named == endpoint)

    def affected(self, key: Key) -> list[Key]:
        """Whose plans a change may alter. A model may have just left any endpoint beside it."""
        beside = [each for each in self._entries[ENDPOINT] if each.namespace == key.namespace]
        return [key, *(self.members(key) or beside)]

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
        if kind == MODEL:
            self._endpoint_of.pop(key, None)
            if endpoint := live["spec"].get("endpoint"):
                self._endpoint_of[key] = Key(key.namespace, owner_label(ENDPOINT, endpoint))
        return True

    def remove(self, kind: Kind, key: Key, name: str, version: int) -> bool:
        """Removes the object unless it is newer than `version`, and says whether it did."""
        removed, entries = self._removed[kind], self._entries[kind].get(key, {})
        removed[key, name] = max(version, removed.get((key, name), 0))
        if name not in entries or entries[name].version > version:
            return False
        del entries[name]
        if kind == MODEL:
            self._endpoint_of.pop(key, None)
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
