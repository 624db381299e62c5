"""vLLM takes a part's `uuid` as the name of its image, and neither checks it nor salts it.

Whoever sent a name first would decide what image every later client gets under it.
"""

from typing import Any


def _has_id(part: Any) -> bool:
    return type(part) is dict and "uuid" in part


def without_ids(items: Any) -> list[Any] | None:
    """The messages with no such names, so that the engine goes by content. None if unchanged."""
    if type(items) is not list:
        return None
    cleaned = None
    for number, item in enumerate(items):
        for field in ("content", "output") if type(item) is dict else ():
            if type(parts := item.get(field)) is list and any(map(_has_id, parts)):
                cleaned = cleaned or list(items)
                kept = [
                    {k: v for k, v in part.items() if k != "uuid"} if _has_id(part) else part
                    for part in parts
                ]
                cleaned[number] = cleaned[number] | {field: kept}
    return cleaned
