"""Whether a child needs applying, without asking the API server.

The server records which fields each manager owns, and takes a field away from us when anyone else
changes or removes it. So a child is as we left it exactly when we still own every field that we
set. Comparing values would instead trip over defaults, "0.5" against "500m", and webhooks.
"""

import json
from functools import lru_cache
from typing import Any

from kvroute_operator.manifests.model import digest
from kvroute_operator.merge import merged
from kvroute_operator.spec import Object

FIELD_MANAGER = "kvroute"
APPLIED_ANNOTATION = "kvroute.dev/applied"


def stamped(manifest: Object) -> Object:
    """With a hash of itself, which shows whether what we want has changed."""
    stamp = {"metadata": {"annotations": {APPLIED_ANNOTATION: digest(manifest)}}}
    result: Object = merged(manifest, stamp)
    return result


@lru_cache(maxsize=4096)
def _item_key(entry: str) -> Object:
    return dict(json.loads(entry.removeprefix("k:")))


def _owns_item(owned: Object, item: Any) -> bool:
    if not isinstance(item, dict):
        return f"v:{json.dumps(item)}" in owned
    return any(
        # A key's field may have been defaulted, as a port's protocol is.
        all(item.get(name, value) == value for name, value in _item_key(entry).items())
        and _owns(fields, item)
        for entry, fields in owned.items()
        if entry.startswith("k:")
    )


def _owns(owned: Object, value: Any) -> bool:
    """An empty `owned` stands for the whole value."""
    if owned and isinstance(value, dict):
        # A keyed list is owned item by item, so an empty one leaves no record.
        keys = (key for key in value if value[key] != [])
        return all(f"f:{key}" in owned and _owns(owned[f"f:{key}"], value[key]) for key in keys)
    if owned and isinstance(value, list):
        return all(_owns_item(owned, item) for item in value)
    return True


def owned_fields(live: Object) -> list[Object]:
    entries = live["metadata"].get("managedFields", ())
    return [e for e in entries if (e["manager"], e["operation"]) == (FIELD_MANAGER, "Apply")]


def is_current(live: Object, manifest: Object) -> bool:
    """`manifest` is stamped."""
    metadata = manifest["metadata"]
    stamp = live["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION)
    if stamp != metadata["annotations"][APPLIED_ANNOTATION]:
        return False
    tracked: Object = {
        "metadata": {key: metadata[key] for key in ("labels", "annotations", "ownerReferences")},
        **{key: manifest[key] for key in ("spec", "data") if key in manifest},
    }
    return any(_owns(entry["fieldsV1"], tracked) for entry in owned_fields(live))
