"""Decides how to bring an engine's LoRA adapters in line with a list, with no restart.

An adapter is withdrawn from the heartbeats a moment before it is unloaded, so that no request is on
its way to it. One with a new path is unloaded and then loaded: SGLang has no other way, and after
vLLM's `load_inplace` every request asks for the weights to be read again.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

NOTICE_SECONDS = 1.0
RETRY_SECONDS = 15.0


class Change(NamedTuple):
    name: str
    # None unloads it.
    path: str | None


class Failure(NamedTuple):
    change: Change
    cause: str
    retry_at: float


class Adapters:
    """Adapters that were never in the list, such as the engine's own arguments, are left alone."""

    def __init__(self) -> None:
        self.list_problem = ""
        # Counts what routers should hear of at once.
        self.changes = 0
        self._wanted: Mapping[str, str] = {}
        # Paths by name, as the engine gives them; None until it has.
        self._loaded: Mapping[str, str] | None = None
        # The paths that we asked for, which an engine may spell its own way.
        self._asked: dict[str, str] = {}
        self._unload_at: dict[str, float] = {}
        self._failures: dict[str, Failure] = {}

    @property
    def served(self) -> tuple[str, ...]:
        return tuple(name for name in self._loaded or () if not self._is_stale(name))

    @property
    def pending(self) -> tuple[str, ...]:
        """Worth waiting for: not those that the engine has refused."""
        refused = (name for name, failure in self._failures.items() if failure.change.path)
        settled = {*self.served, *refused}
        return tuple(name for name in self._wanted if name not in settled)

    @property
    def problem(self) -> str:
        for (name, path), cause, _ in self._failures.values():
            return f"the adapter {name} cannot be {'loaded' if path else 'unloaded'}: {cause}"
        return self.list_problem

    def on_wanted(self, wanted: Mapping[str, str]) -> None:
        if wanted != self._wanted:
            loaded = self._loaded or {}
            self._asked = {n: loaded[n] for n in self._wanted if n in loaded} | self._asked
            self._wanted, self._failures = wanted, {}
            self.changes += 1

    def on_loaded(self, loaded: Mapping[str, str]) -> list[str]:
        """Returns the adapters whose cached blocks can no longer be counted on."""
        before, self._loaded = self._loaded or {}, loaded
        gone = [name for name, path in before.items() if loaded.get(name) != path]
        self._asked = {name: path for name, path in self._asked.items() if name not in gone}
        return gone

    def next_change(self, now: float) -> Change | None:
        if self._loaded is None:
            return None
        stale = filter(self._is_stale, self._loaded)
        self._unload_at = {name: self._unload_at.get(name, now + NOTICE_SECONDS) for name in stale}
        changes = [Change(name, None) for name, due in self._unload_at.items() if due <= now]
        changes += [Change(*each) for each in self._wanted.items() if each[0] not in self._loaded]
        self._failures = {n: f for n, f in self._failures.items() if f.change in changes}
        return next((change for change in changes if self._retry_at(change) <= now), None)

    def on_done(self, change: Change, failure: str, now: float) -> None:
        self._failures.pop(change.name, None)
        if failure:
            self._failures[change.name] = Failure(change, failure, now + RETRY_SECONDS)
        elif change.path:
            self._asked[change.name] = change.path

    def _is_stale(self, name: str) -> bool:
        if name in self._asked:
            return self._asked[name] != self._wanted.get(name)
        return name in self._wanted and self._wanted[name] != (self._loaded or {})[name]

    def _retry_at(self, change: Change) -> float:
        failure = self._failures.get(change.name)
        return failure.retry_at if failure else -inf
