"""The kinds of Kubernetes object that the operator touches."""

from typing import NamedTuple


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str | None, name: str | None = None) -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"namespaces/{namespace}" if namespace else None
        return "/" + "/".join(filter(None, [root, self.api_version, scope, self.plural, name]))


MODEL = Kind("kvroute.dev/v1alpha1", "RoutedModel", "routedmodels")
ENDPOINT = Kind(MODEL.api_version, "ModelEndpoint", "modelendpoints")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
SERVICE = Kind("v1", "Service", "services")
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
INFERENCE_POOL = Kind("inference.networking.k8s.io/v1", "InferencePool", "inferencepools")
POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
POD = Kind("v1", "Pod", "pods")
SECRET = Kind("v1", "Secret", "secrets")
EVENT = Kind("v1", "Event", "events")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")

OWNERS = (MODEL, ENDPOINT)
CHILDREN = {
    kind.name: kind
    for kind in (
        DEPLOYMENT,
        SERVICE,
        BUDGET,
        NETWORK_POLICY,
        CONFIG_MAP,
        HTTP_ROUTE,
        INFERENCE_POOL,
        POD_GROUP,
    )
}
# The operator runs without their CRDs. Helm installs ours only with a chart's first release.
OPTIONAL = (ENDPOINT, HTTP_ROUTE, INFERENCE_POOL, POD_GROUP)
WATCHED = (*OWNERS, POD, *CHILDREN.values())
