"""Tells which conversation a prompt continues, from the ids of its prefixes alone."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Conversations(Generic[T]):
    """Remembers where the latest prompt of each of `limit` conversations ends."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_last_id: OrderedDict[int, T] = OrderedDict()

    def continued(self, ids: Sequence[int]) -> T | None:
        """Takes the conversation that `ids` extend furthest, so a second branch is a new one."""
        for each in reversed(ids):
            if each in self._by_last_id:
                return self._by_last_id.pop(each)
        return None

    def add(self, ids: Sequence[int], conversation: T) -> None:
        if ids:
            self._by_last_id[ids[-1]] = conversation
        if len(self._by_last_id) > self._limit:
            self._by_last_id.popitem(last=False)
