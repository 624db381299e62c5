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
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
SERVICE = Kind("v1", "Service", "services")
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
POD = Kind("v1", "Pod", "pods")
SECRET = Kind("v1", "Secret", "secrets")
EVENT = Kind("v1", "Event", "events")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")

CHILDREN = {kind.name: kind for kind in (DEPLOYMENT, SERVICE, BUDGET, NETWORK_POLICY)}
WATCHED = (MODEL, POD, *CHILDREN.values())
