"""Keeps a pool to one model, where the workers of several speak on the same subjects."""

from collections.abc import Sequence

from kvroute_common.wire import Heartbeat

MAX_STRANGERS = 4096


class ModelFilter:
    """With no `models`, it takes the first that it hears of, and workers that name none yet."""

    def __init__(self, models: Sequence[str]) -> None:
        # The first model of each worker that was turned away, the longest silent first.
        self.strangers: dict[str, str] = {}
        self._models = frozenset(models)
        self._takes_nameless = not models

    def takes(self, heartbeat: Heartbeat) -> bool:
        if not heartbeat.models:
            return self._takes_nameless and heartbeat.worker not in self.strangers
        self._models = self._models or frozenset(heartbeat.models)
        self.strangers.pop(heartbeat.worker, None)
        if self._models.isdisjoint(heartbeat.models):
            self.strangers[heartbeat.worker] = heartbeat.models[0]
            if len(self.strangers) > MAX_STRANGERS:
                del self.strangers[next(iter(self.strangers))]
            return False
        return True
