"""Puts the user's settings over the operator's."""

from collections.abc import Iterable, Sequence
from typing import Any

_LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "ports": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
# An item of any other list is replaced whole: a variable cannot have both value and valueFrom.
_MERGED_ITEMS = {"containers", "initContainers"}


def merged(base: Any, overlay: Any, field: str = "") -> Any:
    """Like a strategic merge patch of a pod template: null removes. Changes neither argument."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        changed = {key: merged(base.get(key), value, key) for key, value in overlay.items()}
        return {key: value for key, value in (base | changed).items() if value is not None}
    key = _LIST_KEYS.get(field)
    if key is None or not (_is_object_list(base) and _is_object_list(overlay)):
        return overlay
    items = list(base)
    for item in overlay:
        same = [i for i, old in enumerate(items) if key in item and old.get(key) == item[key]]
        if same:
            items[same[0]] = merged(items[same[0]], item) if field in _MERGED_ITEMS else item
        else:
            items.append(item)
    return items


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _flag(argument: str) -> str:
    return argument.partition("=")[0].replace("_", "-")


def merged_args(ours: Iterable[Sequence[str]], theirs: Sequence[str] | None) -> list[str]:
    """Each of `ours` is a flag and its values. It is left out if `theirs` names the same flag."""
    named = {_flag(argument) for argument in theirs or ()}
    kept = [argument for group in ours if _flag(group[0]) not in named for argument in group]
    return [*kept, *(theirs or ())]
