"""Naming a few of many in a sentence."""

from collections.abc import Iterable

MOST_NAMED = 3


def listed(names: Iterable[str]) -> str:
    every = sorted(names)
    more = f" and {len(every) - MOST_NAMED} more" if len(every) > MOST_NAMED else ""
    return ", ".join(every[:MOST_NAMED]) + more
