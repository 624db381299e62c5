"""`/v1/models`, answered from what the workers have reported."""

import time
from typing import Any

from kvroute_router.base.errors import ApiError
from kvroute_router.base.refusals import unknown_model
from kvroute_router.models.table import ModelTable
from kvroute_router.workers.fleet import Fleet

_STARTED_AT = int(time.time())


def describe_models(table: ModelTable, name: str) -> dict[str, Any]:
    """The model with that name, or the list of them all if the name is empty."""
    fleets = {n: p.core.fleet for p in table.pools.values() for n in p.core.fleet.model_names}
    if not name:
        # Clients that take the first entry should get the base model.
        ordered = sorted(fleets, key=lambda model: fleets[model].model_names[model])
        return {"object": "list", "data": [_describe(fleets[model], model) for model in ordered]}
    if name not in fleets:
        raise ApiError.of(unknown_model(name))
    return _describe(fleets[name], name)


def _describe(fleet: Fleet, name: str) -> dict[str, Any]:
    lengths = [
        info.max_model_len
        for worker in fleet.workers.values()
        if (info := worker.info).max_model_len and (name in info.models or name in info.adapters)
    ]
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "kvroute",
        "max_model_len": min(lengths, default=None),
    }
