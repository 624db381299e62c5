"""The router's pools, and which of them serves a request."""

from collections.abc import Sequence

from kvroute_router.base.errors import ApiError
from kvroute_router.base.refusals import unknown_model
from kvroute_router.models.pool import ModelPool


class ModelTable:
    def __init__(self, pools: Sequence[ModelPool]) -> None:
        self.pools = {pool.settings.pool: pool for pool in pools}
        self.first = pools[0]
        # For requests that are answered before any pool is chosen.
        self.metrics = self.first.core.metrics

    def resolve(self, model: str | None) -> ModelPool:
        """Raises ApiError. A lone pool gets every request, and judges the name itself."""
        if len(self.pools) == 1 or model is None:
            return self.first
        for pool in self.pools.values():
            if model in pool.core.fleet.model_names:
                return pool
        raise ApiError.of(unknown_model(model))

    def holder_of(self, response_id: str, now: float) -> ModelPool:
        """The pool that keeps a stored response, as far as is known."""
        holders = (p for p in self.pools.values() if p.core.responses.lookup(response_id, now))
        return next(holders, self.first)
