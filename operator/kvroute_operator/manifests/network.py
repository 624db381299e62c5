"""Services, NetworkPolicies and disruption budgets."""

from kvroute_operator.engines import IN_POD
from kvroute_operator.kinds import BUDGET, NETWORK_POLICY, SERVICE
from kvroute_operator.manifests.model import Model, Part
from kvroute_operator.manifests.pods import (
    ADMIN_PORT,
    NATS_PORT,
    PICKER_PORT,
    ROUTER_PORT,
    SIDECAR_PORT,
)
from kvroute_operator.spec import AllowFrom, Object

# NATS speaks first, so a mesh that waits to detect the protocol would never let a client connect.
OPAQUE_NATS = {"config.linkerd.io/opaque-ports": str(NATS_PORT)}
# Istio's ambient mode delivers all traffic on one port, and probes from one address.
AMBIENT_PORT = 15008
AMBIENT_PROBES = {"ipBlock": {"cidr": "169.254.7.127/32"}}


def tcp_ports(**numbers: int) -> list[Object]:
    """A mesh routes HTTP by its Host header, and gives no mTLS to one that names a pod's IP."""
    return [{"name": name, "port": port, "appProtocol": "tcp"} for name, port in numbers.items()]


def _scheme(model: Model) -> str:
    return "https" if model.front.spec.router.tls_secret_ref else "http"


def public_url(model: Model) -> str:
    model = model.front
    port = model.spec.router.service.port
    return f"{_scheme(model)}://{model.service_name}.{model.namespace}.svc:{port}"


def public_service(model: Model) -> Object:
    """It leaves out the admin port."""
    service = model.spec.router.service
    port = {"name": _scheme(model), "port": service.port, "targetPort": "http"}
    spec = {"type": service.type, "selector": model.front.selector("router"), "ports": [port]}
    manifest = model.child(SERVICE, "router", model.service_name, spec=spec)
    if service.annotations:
        manifest["metadata"]["annotations"] = dict(service.annotations)
    return manifest


def pool_service(model: Model, part: Part) -> Object:
    """Lists the addresses that routers may send prompts to.

    Loading pods are listed too, so that DNS caches know a worker by the time it is ready.
    """
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": model.selector(part),
        "ports": tcp_ports(http=IN_POD.port, sidecar=SIDECAR_PORT),
    }
    return model.child(SERVICE, part, spec=spec)


def admin_service(model: Model) -> Object:
    """Tells a mesh of the routers' admin port, which is called by pod IP."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": model.selector("router"),
        "ports": tcp_ports(admin=ADMIN_PORT),
    }
    return model.child(SERVICE, "router", spec=spec)


def nats_service(model: Model) -> Object:
    spec = {"selector": model.selector("nats"), "ports": tcp_ports(nats=NATS_PORT)}
    manifest = model.child(SERVICE, "nats", spec=spec)
    manifest["metadata"]["annotations"] = dict(OPAQUE_NATS)
    return manifest


def disruption_budget(model: Model, part: Part) -> Object:
    spec = {
        "selector": {"matchLabels": model.selector(part)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return model.child(BUDGET, part, spec=spec)


def _allow(peers: list[Object], *ports: int) -> Object:
    """No peers means anyone, and no ports means any."""
    rule = {"from": peers, "ports": [{"protocol": "TCP", "port": port} for port in ports]}
    return {key: value for key, value in rule.items() if value}


def _namespaces(names: set[str]) -> list[Object]:
    return [
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
        for name in sorted(names)
    ]


def _allow_gateways(model: Model, port: int) -> list[Object]:
    gateway = model.spec.gateway
    if gateway is None or not model.has_picker:
        return []
    parents = (parent.namespace or model.namespace for parent in gateway.parent_refs)
    return [_allow(_namespaces(set(gateway.proxy_namespaces or parents)), port)]


def network_policy(model: Model, part: Part) -> Object:
    routers, workers = (
        {"podSelector": {"matchLabels": model.component(name)}} for name in ("router", "worker")
    )
    admins = _namespaces({model.namespace, *model.settings.admin_namespaces})
    allowed = model.spec.allow_from or AllowFrom()
    if part == "router":
        public = [] if allowed.clients == () else [_allow(list(allowed.clients or ()), ROUTER_PORT)]
        ingress = [*public, _allow(admins, ADMIN_PORT)]
        ingress += _allow_gateways(model, PICKER_PORT)
    elif part == "nats":
        ingress = [_allow([routers, {"podSelector": {"matchLabels": model.publishers}}], NATS_PORT)]
    else:
        # KV transfer between workers picks its ports as it goes.
        ingress = [
            _allow([routers, *(allowed.engines or ())], IN_POD.port),
            _allow(admins, SIDECAR_PORT),
            _allow([workers]),
        ]
        ingress += _allow_gateways(model, IN_POD.port)
        if model.endpoint:
            theirs = {"podSelector": {"matchLabels": model.endpoint.component("router")}}
            ingress.append(_allow([theirs], IN_POD.port))
    if model.settings.mesh == "ambient":
        # The tunnel hides the real port, so a peer that may reach one port may reach them all.
        tunnels = [
            _allow(rule.get("from", []), AMBIENT_PORT) for rule in ingress if "ports" in rule
        ]
        ingress += [*tunnels, _allow([AMBIENT_PROBES])]
    spec = {
        "podSelector": {"matchLabels": model.selector(part)},
        "policyTypes": ["Ingress"],
        "ingress": ingress,
    }
    return model.child(NETWORK_POLICY, part, spec=spec)


def guards(model: Model, part: Part) -> list[Object]:
    policies = [network_policy(model, part)] if model.spec.network_policy else []
    budgets = [] if part == "nats" else [disruption_budget(model, part)]
    in_mesh = part == "router" and model.settings.mesh != "none"
    return [*policies, *budgets, *([admin_service(model)] if in_mesh else [])]
