"""Reads a RoutedModel or a ModelEndpoint out of the store, with what it needs of the others."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from kvroute_operator.endpoint_spec import EndpointSpec
from kvroute_operator.kinds import ENDPOINT, MODEL
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.model import Model, Settings
from kvroute_operator.planning.observed import is_ending
from kvroute_operator.planning.problems import Blocked
from kvroute_operator.runtime.store import Key, Store
from kvroute_operator.spec import Object, Spec


def read_owner(store: Store, key: Key, live: Object, settings: Settings, secret_uid: str) -> Model:
    """Raises Blocked. `secret_uid` is that of the owner's own NATS password."""
    owner = replace(_parse(live, settings), nats_secret_uid=secret_uid)
    if isinstance(owner, Endpoint):
        members = []
        for each in filter(None, map(store.owner, store.members(key))):
            with suppress(Blocked):  # The member reports that itself.
                members.append(_parse(each, settings))
        return replace(owner, members=tuple(members))
    return _joined(owner, store, key) if owner.spec.endpoint else owner


def _parse(live: Object, settings: Settings) -> Model:
    namespace, name, uid = (live["metadata"][part] for part in ("namespace", "name", "uid"))
    try:
        if live["kind"] == MODEL.name:
            return Model(namespace, name, uid, msgspec.convert(live["spec"], Spec), settings)
        spec = msgspec.convert(live["spec"], EndpointSpec)
        return Endpoint.of(namespace, name, uid, spec, settings)
    except msgspec.ValidationError as error:
        raise Blocked("InvalidSpec", str(error)) from error


def _joined(model: Model, store: Store, key: Key) -> Model:
    """The model with its endpoint's bus in place of its own."""
    named = f"the {ENDPOINT.name} {model.spec.endpoint}"
    live = store.owner(store.front(key))
    if live is None or is_ending(live):
        raise Blocked("EndpointNotFound", f"{named} does not exist in this namespace")
    secret_uid = live["status"].get("natsSecretUid", "")
    endpoint = replace(_parse(live, model.settings), nats_secret_uid=secret_uid)
    if not (secret_uid or endpoint.spec.nats):
        raise Blocked("Starting", f"waiting for {named} to be put in place")
    if model.spec.worker.api_key_secret_ref not in (None, endpoint.spec.worker.api_key_secret_ref):
        message = f"worker.apiKeySecretRef must equal the engineApiKeySecretRef of {named}"
        raise Blocked("InvalidSpec", message)
    spec = msgspec.structs.replace(model.spec, nats=endpoint.spec.nats)
    return replace(model, spec=spec, endpoint=endpoint, nats_secret_uid=secret_uid)
