"""Puts the user's settings over the operator's."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from types import MappingProxyType
from typing import Any

# Other spellings of flags, each with the usual one. Both have dashes for underscores.
Aliases = Mapping[str, str]
NO_ALIASES: Aliases = MappingProxyType({})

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


def _container_field(template: Any, name: str, field: str) -> Any:
    """From a user's pod template, which may have any shape."""
    try:
        (given,) = (each[field] for each in template["spec"]["containers"] if each["name"] == name)
    except (KeyError, TypeError, ValueError):
        return None
    return given


def container_resources(template: Any, name: str) -> dict[str, dict[str, Any]]:
    given = _container_field(template, name, "resources")
    try:
        return {kind: dict(given.get(kind) or {}) for kind in ("requests", "limits")}
    except (AttributeError, TypeError, ValueError):
        return {"requests": {}, "limits": {}}


def container_env(template: Any, name: str) -> list[dict[str, Any]]:
    given = _container_field(template, name, "env")
    return given if _is_object_list(given) else []


def _flag(argument: str, aliases: Aliases) -> str:
    spelled = argument.partition("=")[0].replace("_", "-")
    return aliases.get(spelled, spelled)


def flag_value(
    arguments: Sequence[str] | None, flag: str, aliases: Aliases = NO_ALIASES
) -> str | None:
    """What follows its last use, which means nothing for a switch. None if it is not there."""
    found = None
    for argument, following in zip_longest(arguments or (), (arguments or ())[1:], fillvalue=""):
        if _flag(argument, aliases) == _flag(flag, aliases):
            found = argument.partition("=")[2] if "=" in argument else following
    return found


def flag_count(
    arguments: Sequence[str] | None, flag: str, aliases: Aliases = NO_ALIASES
) -> int | None:
    """None too for a value that is not a count: the program itself will refuse it."""
    value = flag_value(arguments, flag, aliases) or ""
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else None


def merged_args(
    ours: Iterable[Sequence[str]], theirs: Sequence[str] | None, aliases: Aliases = NO_ALIASES
) -> list[str]:
    """Each of `ours` is a flag and its values. It is left out if `theirs` names the same flag."""
    named = {_flag(argument, aliases) for argument in theirs or ()}
    kept = [word for group in ours if _flag(group[0], aliases) not in named for word in group]
    return [*kept, *(theirs or ())]
