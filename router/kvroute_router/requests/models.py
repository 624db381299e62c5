"""`/v1/models`, answered from what the workers have reported."""

import time
from typing import Any

from kvroute_router.base.errors import ApiError
from kvroute_router.base.refusals import unknown_model
from kvroute_router.models.table import Backend, ModelTable
from kvroute_router.requests.allowed import allowed_backends
from kvroute_router.requests.keys import Identity

_STARTED_AT = int(time.time())


def describe_models(table: ModelTable, name: str, key: Identity | None = None) -> dict[str, Any]:
    """The model with that name, or the list of them all if the name is empty."""
    names = dict(table.names())
    if key is not None and key.models is not None:
        names = {n: found for n in names if (found := allowed_backends(key, n, names[n]))}
    if not name:
        return {"object": "list", "data": [_describe(*each) for each in names.items()]}
    if name not in names:
        raise ApiError.of(unknown_model(name))
    return _describe(name, names[name])


def _describe(name: str, backends: list[Backend]) -> dict[str, Any]:
    lengths = [
        info.max_model_len
        for pool, model, _ in backends
        for worker in pool.core.fleet.workers.values()
        if (info := worker.info).max_model_len and (model in info.models or model in info.adapters)
    ]
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "kvroute",
        "max_model_len": min(lengths, default=None),
    }
