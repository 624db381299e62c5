"""Which of a RoutedModel's fields replace its workers when they change.

Every field is named in one of the two lists, itself or by a parent. A field that joins `HASHED`
must default to None, or it would change the hash of every model that exists.
"""

import msgspec

from kvroute_common.wire import Role
from kvroute_operator.manifests.model import Model, digest
from kvroute_operator.spec import Object

HASHED = {
    "model",
    "engine",
    "revision",
    "servedModelName",
    "adapters",
    "tokenizer",
    "chatTemplate",
    "hfTokenSecretRef",
    "modelVolume",
    "imagePullSecrets",
    "endpoint",
    "worker.image",
    "worker.args",
    "worker.env",
    "worker.gpus",
    "worker.dataParallel",
    "worker.resources",
    "worker.engineConfig",
    "worker.podTemplate",
    "worker.gpuResource",
    "worker.apiKeySecretRef",
    "worker.drainSeconds",
    "worker.startupSeconds",
    "worker.nodes",
    "worker.hostCache",
    "worker.rdma",
    "worker.cacheVolume",
    "worker.storeResponses",
    "nats.url",
    "nats.tlsFirst",
    "nats.userSecretRef",
    "nats.credsSecretRef",
    "nats.caSecretRef",
    "nats.tlsSecretRef",
}
UNHASHED = {
    "replicas",
    "router",
    # Its pods' fields take the place of `worker`'s in the prefill pool's own hash.
    "prefill",
    "autoscaling",
    "rollout",
    "networkPolicy",
    "gateway",
    "existing",
    "allowFrom",
    "natsPodTemplate",
}


def _hashed(given: Object, prefix: str = "") -> Object:
    kept = {}
    for name, value in given.items():
        if prefix + name in HASHED:
            kept[name] = value
        elif any(path.startswith(f"{prefix}{name}.") for path in HASHED):
            kept[name] = _hashed(value, f"{prefix}{name}.")
    return kept


def spec_hash(model: Model, role: Role, with_adapters: bool = True) -> str:
    """Covers all that the user chose for these pods, and nothing that the operator chose."""
    spec = model.spec if with_adapters else msgspec.structs.replace(model.spec, adapters=None)
    return digest([_hashed(msgspec.to_builtins(spec)), role, model.nats_secret_uid])
