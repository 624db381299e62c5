"""What puts a model or an endpoint behind a Gateway."""

import msgspec

from kvroute_operator.kinds import HTTP_ROUTE, INFERENCE_POOL, SERVICE
from kvroute_operator.manifests.model import Model, child_name
from kvroute_operator.manifests.pods import PICKER_PORT
from kvroute_operator.spec import Gateway, Object


def _http_route(model: Model, gateway: Gateway, backend: Object) -> Object:
    # A gateway's own default, 15 s in Envoy, would cut streams.
    rule = {"backendRefs": [backend], "timeouts": {"request": "0s"}}
    spec = {"parentRefs": list(msgspec.to_builtins(gateway.parent_refs)), "rules": [rule]}
    if gateway.hostnames:
        spec["hostnames"] = list(gateway.hostnames)
    return model.child(HTTP_ROUTE, "router", model.service_name, spec=spec)


def gateway_manifests(model: Model) -> list[Object]:
    gateway, name = model.spec.gateway, model.service_name
    if gateway is None:
        return []
    if not model.has_picker:
        return [_http_route(model, gateway, {"name": name, "port": model.spec.router.service.port})]
    picker = child_name(model.name, "-picker")
    service = {
        "selector": model.selector("router"),
        "ports": [{"name": "grpc-ext-proc", "port": PICKER_PORT}],
    }
    existing = model.spec.existing
    pool = {
        "selector": {
            "matchLabels": dict(existing.selector) if existing else model.selector("worker")
        },
        "targetPorts": [{"number": model.engine_port}],
        # The picker also checks keys and routes, so no request may pass without it.
        "endpointPickerRef": {
            "name": picker,
            "port": {"number": PICKER_PORT},
            "failureMode": "FailClose",
        },
    }
    group = INFERENCE_POOL.api_version.partition("/")[0]
    return [
        model.child(SERVICE, "router", picker, spec=service),
        model.child(INFERENCE_POOL, "router", name, spec=pool),
        _http_route(model, gateway, {"group": group, "kind": INFERENCE_POOL.name, "name": name}),
    ]
