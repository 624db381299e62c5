"""The router's pools, and the names that lead to them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvroute_router.base.errors import ApiError
from kvroute_router.base.metrics import Metrics
from kvroute_router.base.refusals import NO_WORKER, unknown_model
from kvroute_router.models.pool import ModelPool
from kvroute_router.models.settings import ANY_NAME, Catalog, Share


class Backend(NamedTuple):
    pool: ModelPool
    # What the pool's engines are asked for.
    model: str | None
    weight: float | None = None


class ModelTable:
    """`own` is the pool that the router's flags describe, unless a file describes them all."""

    def __init__(self, own: ModelPool | None = None) -> None:
        self.pools = {own.settings.pool: own} if own else {}
        self.catalog = Catalog()
        # Why a pool is not running as the catalog describes it.
        self.failures: dict[str, str] = {}
        # For requests that are answered before any pool is chosen.
        self.metrics = own.core.metrics if own else Metrics()
        self.own = own
        self._owners: dict[str, list[ModelPool]] = {}

    @property
    def only(self) -> ModelPool | None:
        """The pool of a router that is set up for just one. It gets every request."""
        return self.own if len(self.pools) == 1 else None

    @property
    def usual(self) -> ModelPool | None:
        """The pool that is meant where none is named."""
        return next(iter(self.pools.values())) if len(self.pools) == 1 else self.own

    def put(self, name: str, pool: ModelPool | None) -> None:
        if pool is None:
            self.pools.pop(name, None)
        else:
            self.pools[name] = pool
        self.index_names()

    def index_names(self) -> None:
        """Call now and then: workers come and go, and bring their names."""
        self._owners = {}
        for pool in self.pools.values():
            for name in pool.core.fleet.model_names:
                self._owners.setdefault(name, []).append(pool)

    def resolve(self, model: str | None, response_id: str | None, now: float) -> list[Backend]:
        """Those that may serve a request, never none. Raises ApiError."""
        if (pool := self.only) is not None:
            return [Backend(pool, model)]
        backends = self._named(model)
        # Only one pool has a stored response, whatever its weight is by now.
        holder = None if response_id is None else self.holder_of(response_id, now)
        weighted = [b for b in backends if b.weight != 0 or response_id is not None]
        found = [b for b in backends if b.pool is holder] or weighted
        if not found:
            raise ApiError.of(NO_WORKER)
        return found

    def _named(self, model: str | None) -> list[Backend]:
        routes = self.catalog.routes
        if model is not None and model in routes:
            return self._backends(routes[model], model)
        if owners := self._owners_of(model or ""):
            return [Backend(pool, model) for pool in owners]
        if any(model in (*each.models, *each.adapters) for each in self.catalog.pools.values()):
            return []
        if ANY_NAME in routes:
            return self._backends(routes[ANY_NAME], model)
        if model is not None:
            raise ApiError.of(unknown_model(model))
        if (pool := self.usual) is not None:
            return [Backend(pool, None)]
        raise ApiError(400, "model_required", "Name a model. /v1/models lists them.")

    def names(self) -> Iterator[tuple[str, list[Backend]]]:
        """Every name that can be asked for. Clients that take the first get no adapter."""
        self.index_names()
        for name, shares in self.catalog.routes.items():
            if name != ANY_NAME:
                yield name, self._backends(shares, name)
        owned = self._owners.items()
        for name, pools in sorted(owned, key=lambda each: _names(each[1][0])[each[0]]):
            if name not in self.catalog.routes:
                yield name, [Backend(pool, name) for pool in pools]

    def holder_of(self, response_id: str, now: float) -> ModelPool | None:
        """The pool that keeps a stored response, as far as is known."""
        holders = (p for p in self.pools.values() if p.core.responses.lookup(response_id, now))
        return next(holders, None)

    def _owners_of(self, model: str) -> list[ModelPool]:
        # SGLang's clients may ask for "base:adapter".
        return self._owners.get(model) or self._owners.get(model.partition(":")[0], [])

    def _backends(self, shares: Sequence[Share], asked: str | None) -> list[Backend]:
        found = ((self.pools.get(share.pool), share) for share in shares)
        return [
            Backend(pool, share.model or _served_name(pool, asked), share.weight)
            for pool, share in found
            if pool is not None
        ]


def _served_name(pool: ModelPool, asked: str | None) -> str | None:
    """The name that was asked for if the pool has it, and otherwise its base model's."""
    return asked if asked in _names(pool) else pool.base_model or asked


def _names(pool: ModelPool) -> Mapping[str, bool]:
    return pool.core.fleet.model_names
