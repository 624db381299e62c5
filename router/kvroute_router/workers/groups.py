"""Which of a pool's workers could take each kind of request."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

from kvroute_common.engines import ENGINES
from kvroute_common.wire import Engine
from kvroute_router.workers.candidate_set import CandidateSet
from kvroute_router.workers.worker import Worker

# whole: can run a request by itself. decode: can end one. prefill: can start a hand-off.
Duty = Literal["whole", "decode", "prefill"]
# A test of a worker's heartbeat. Its answers are remembered, so there must be few that differ.
Need = Callable[[Worker], bool]


class Groups:
    """Answers are remembered until `clear`, which the fleet calls when a worker changes."""

    def __init__(
        self, workers: Mapping[str, Worker], model_names: Callable[[], Mapping[str, bool]]
    ) -> None:
        self._workers = workers
        self._model_names = model_names
        self._sets: dict[tuple[Duty, str | None, Engine | None, Need | None], CandidateSet] = {}
        self._spokesmen: dict[tuple[str | None, Engine | None, Need | None], Worker | None] = {}

    def clear(self) -> None:
        self._sets.clear()
        self._spokesmen.clear()

    def candidates(
        self, duty: Duty, model: str | None, engine: Engine | None = None, need: Need | None = None
    ) -> CandidateSet:
        found = self._sets.get((duty, model, engine, need))
        if found is None:
            key = (duty, self._known(model), engine, need)
            if (found := self._sets.get(key)) is None:
                found = self._sets[key] = self._find_candidates(*key)
        return found

    def spokesman(
        self, model: str | None, engine: Engine | None = None, need: Need | None = None
    ) -> Worker | None:
        """A worker of the engine that most of the model's workers run."""
        if (key := (model, engine, need)) not in self._spokesmen:
            key = (self._known(model), engine, need)
            if key not in self._spokesmen:
                self._spokesmen[key] = self._find_spokesman(*key)
        return self._spokesmen[key]

    def loading(self, model: str | None) -> list[Worker]:
        """The workers whose sidecars have yet to load this adapter."""
        return [w for w in self._workers.values() if model in w.info.pending_adapters]

    def _known(self, model: str | None) -> str | None:
        """Names that clients make up share one entry."""
        return model if model in self._model_names() else None

    def _is_adapter(self, model: str | None) -> bool:
        return model is not None and self._model_names()[model]

    def _serving(self, model: str | None) -> list[Worker]:
        """An adapter that no worker has or is loading is left for an engine to find."""
        workers = self._workers.values()
        serving = [worker for worker in workers if _serves(worker, model)]
        if serving or not self._is_adapter(model) or self.loading(model):
            return serving
        return [worker for worker in workers if ENGINES[worker.engine].finds_adapters]

    def _find_spokesman(
        self, model: str | None, engine: Engine | None, need: Need | None
    ) -> Worker | None:
        able = _suited(self._serving(model) or self.loading(model), engine, need)
        able = [worker for worker in able if worker.reported_state == "ready"] or able
        counts = Counter(worker.engine for worker in able)
        # Ties break alike in every router.
        return max(able, key=lambda w: (counts[w.engine], w.engine, w.id), default=None)

    def _find_candidates(
        self, duty: Duty, model: str | None, engine: Engine | None, need: Need | None
    ) -> CandidateSet:
        suited = _suited(self._serving(model), engine, need)
        able = [w for w in suited if w.reported_state == "ready" and _does(w, duty)]
        if duty == "whole":
            able = [worker for worker in able if worker.role != "prefill"] or able
        chosen = [worker for worker in able if not worker.standing.ejected_for]
        # The ejected are better than none. A failing prefill pool can be done without, where the
        # engine allows it.
        if not chosen:
            chosen = [w for w in able if duty != "prefill" or not w.can_serve_alone]
        targets = [target for worker in chosen for target in worker.targets.values()]
        return CandidateSet(targets, model if self._is_adapter(model) else None)


def _suited(workers: list[Worker], engine: Engine | None, need: Need | None) -> list[Worker]:
    return [w for w in workers if engine in (None, w.engine) and (need is None or need(w))]


def _serves(worker: Worker, model: str | None) -> bool:
    """A worker that has named no model is taken to serve the pool's."""
    info = worker.info
    return model is None or not info.models or model in info.models or model in info.adapters


def _does(worker: Worker, duty: Duty) -> bool:
    if duty == "whole":
        return worker.can_serve_alone
    return (worker.role == "prefill") == (duty == "prefill")
