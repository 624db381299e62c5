"""What stands in front of workers: a model's own routers and bus, or an endpoint's.

A model that moves onto an endpoint keeps its own, untouched, while its workers roll over to the
endpoint's bus. Its Service then leads to the endpoint's routers, until the user deletes it.
"""

from kvroute_operator.kinds import SERVICE
from kvroute_operator.manifests import network
from kvroute_operator.manifests.config_maps import adapters_config_map, models_config_map
from kvroute_operator.manifests.endpoint import Endpoint
from kvroute_operator.manifests.gateway import gateway_manifests
from kvroute_operator.manifests.model import COMPONENT_LABEL, Model
from kvroute_operator.manifests.nats import nats_deployment
from kvroute_operator.manifests.router import router_deployment
from kvroute_operator.planning.observed import Observed, Ref
from kvroute_operator.spec import Object
from kvroute_operator.workloads.live import Live


def config_maps(model: Model) -> list[Object]:
    if isinstance(model, Endpoint):
        return [models_config_map(model)]
    return [adapters_config_map(model)] if model.spec.adapters else []


def bus_manifests(model: Model) -> list[Object]:
    if model.spec.nats or model.endpoint:
        return []
    return [*network.guards(model, "nats"), network.nats_service(model), nats_deployment(model)]


def router_manifests(seen: Observed) -> list[Object]:
    model = seen.model
    if model.endpoint:
        has_service = Ref(SERVICE.name, model.service_name) in seen.children
        return [network.public_service(model)] if has_service and not move_awaits(seen) else []
    return [
        *network.guards(model, "router"),
        network.public_service(model),
        router_deployment(model),
        *(each for each in gateway_manifests(model) if each["kind"] not in seen.unserved_kinds),
    ]


def is_own_front(child: Object) -> bool:
    return child["metadata"].get("labels", {}).get(COMPONENT_LABEL) in ("router", "nats")


def move_awaits(seen: Observed) -> str:
    """Why a model on an endpoint still needs its own routers. Empty if it does not."""
    endpoint = seen.endpoint
    if endpoint is None or Live.deployment(seen, "router") is None:
        return ""
    publishers = endpoint.model.publishers.items()
    pods = seen.pods("worker") + seen.pods("prefill")
    if not all(publishers <= pod["metadata"]["labels"].items() for pod in pods):
        return "the workers to roll over to its NATS"
    workers = seen.progress("worker").ready + seen.progress("prefill").ready
    theirs = {pod["metadata"]["name"] for pod in endpoint.pods("router")}
    reports = [seen.reports.get(name) for name in seen.serving_routers if name in theirs]
    is_found = all(
        report and sum(each.state == "ready" for each in report.workers) >= workers
        for report in reports
    )
    return "" if reports and is_found else "its routers to find the workers"
