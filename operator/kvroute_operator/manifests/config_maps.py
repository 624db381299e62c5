"""What pods read again while they run: an endpoint's models, and a model's adapters."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from kvroute_operator import engines
from kvroute_operator.endpoint_spec import Backend
from kvroute_operator.kinds import CONFIG_MAP
from kvroute_operator.manifests import pods
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.model import Model, digest
from kvroute_operator.manifests.router import pool_flags
from kvroute_operator.merge import merged_args
from kvroute_operator.spec import Object

_REPEATED_FLAGS = ("model", "adapter")


def adapters_config_map(model: Model) -> Object:
    listed = json.dumps(msgspec.to_builtins(model.spec.adapters), indent=1, ensure_ascii=False)
    data = {pods.ADAPTERS_FILE: listed}
    return model.child(CONFIG_MAP, "worker", model.config_map_name, data=data)


def _settings(arguments: Sequence[str]) -> Iterator[tuple[str, str | bool]]:
    """Flags as the keys and values of a file."""
    for word, after in zip(arguments, [*arguments[1:], "--"], strict=True):
        flag, is_joined, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            continue
        if is_joined or not after.startswith("--"):
            yield flag, value if is_joined else after
        else:
            yield flag.removeprefix("no-"), not flag.startswith("no-")


def _pool(endpoint: Endpoint, model: Model, files: dict[str, str]) -> Object:
    """Adds the model's chat template to `files`, named by its text so that models share it."""
    spec, ours = model.spec, endpoint.spec.model_volume
    pool: Object = {"adapter": [adapter.name for adapter in spec.adapters]} if spec.adapters else {}
    for key, value in _settings(merged_args(pool_flags(model), spec.router.args)):
        pool[key] = [*pool.get(key, ()), value] if key in _REPEATED_FLAGS else value
    if spec.chat_template:
        name = f"{digest(spec.chat_template)}.jinja"
        files[name], pool["chat-template"] = spec.chat_template, f"{pods.CONFIG_DIR}/{name}"
    is_mounted = ours and spec.model_volume and ours.claim_name == spec.model_volume.claim_name
    if str(pool.get("tokenizer")).startswith(engines.MODELS_DIR) and not is_mounted:
        # The engines then tokenize.
        del pool["tokenizer"]
    return pool


def _share(pool: str, backend: Backend) -> Object:
    share = {"pool": pool, "model": backend.adapter, "weight": backend.weight}
    return {key: value for key, value in share.items() if value is not None}


def models_config_map(endpoint: Endpoint) -> Object:
    """A backend that is not on the endpoint is left out, and so is a route that none can take."""
    files: dict[str, str] = {}
    pools = [_pool(endpoint, model, files) for model in endpoint.members]
    pool_names = {model.name: model.pool_name for model in endpoint.members}
    routes = []
    for route in endpoint.routes:
        backends = [each for each in route.backends if each.model in pool_names]
        if any(each.weight != 0 for each in backends):
            shares = [_share(pool_names[each.model], each) for each in backends]
            routes.append({"name": route.name, "backends": shares})
    listed = {"pools": pools, "routes": routes}
    files[pods.MODELS_FILE] = json.dumps(listed, indent=1, ensure_ascii=False)
    return endpoint.child(CONFIG_MAP, "router", endpoint.config_map_name, data=files)
