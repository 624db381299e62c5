"""The condition `Gateway`: what the Gateways say of our HTTPRoute."""

from kvroute_operator.kinds import HTTP_ROUTE
from kvroute_operator.manifests.gateway import gateway_manifests
from kvroute_operator.planning.observed import Observed, Ref
from kvroute_operator.status import Condition


def gateway_conditions(seen: Observed) -> list[Condition]:
    """None without `spec.gateway`."""
    wanted = [manifest["kind"] for manifest in gateway_manifests(seen.model)]
    if not wanted:
        return []
    if missing := [kind for kind in wanted if kind in seen.unserved_kinds]:
        message = f"the cluster has no CRD for {' or '.join(missing)}"
        return [Condition("Gateway", "False", "MissingCRD", message)]
    route = seen.children.get(Ref(HTTP_ROUTE.name, seen.model.service_name), {})
    verdicts = [
        (parent["parentRef"]["name"], each)
        for parent in route.get("status", {}).get("parents", ())
        for each in parent.get("conditions", ())
        if each["type"] in ("Accepted", "ResolvedRefs")
    ]
    for name, each in verdicts:
        if each["status"] != "True":
            message = f"the Gateway {name} says: {each['message']}"
            return [Condition("Gateway", "False", each["reason"], message)]
    if verdicts:
        return [Condition("Gateway", "True", "Accepted", "the HTTPRoute has been accepted")]
    return [Condition("Gateway", "Unknown", "Pending", "no Gateway has answered the HTTPRoute")]
