"""Which models a key may use."""

from typing import Any

from kvroute_router.base.errors import ApiError
from kvroute_router.models.table import Backend
from kvroute_router.requests.keys import Identity


def allowed_backends(key: Identity, asked: str | None, backends: list[Backend]) -> list[Backend]:
    """A route's name opens all its backends, and a model's name that one, under any route."""
    if key.may_use(asked):
        return backends
    return [backend for backend in backends if key.may_use(_own_name(backend))]


def check_models(
    key: Identity, asked: str | None, body: dict[str, Any], backends: list[Backend]
) -> list[Backend]:
    """Those of the backends that the key may use. Raises ApiError if there are none."""
    allowed = allowed_backends(key, asked, backends)
    if not allowed or not all(key.may_use(name) for name in _adapters_named(body)):
        message = f"This key may use only these models: {', '.join(sorted(key.models or ()))}."
        raise ApiError(403, "model_not_allowed", message)
    return allowed


def _own_name(backend: Backend) -> str | None:
    names = backend.pool.core.fleet.model_names
    if backend.model is None:
        return backend.pool.base_model
    adapter = backend.model.partition(":")[2]
    return adapter if backend.model not in names and names.get(adapter) else backend.model


def _adapters_named(body: dict[str, Any]) -> list[str]:
    """Some engines take an adapter from a field of its own, whatever `model` says."""
    paths, request = body.get("lora_path"), body.get("lora_request")
    names = [*(paths if isinstance(paths, list) else [paths])]
    names.append(request.get("lora_name", "") if isinstance(request, dict) else request)
    return [str(name) for name in names if name is not None]
