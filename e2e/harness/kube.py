"""The cluster that KUBECONFIG names, in plain dicts."""

import json
import subprocess
from pathlib import Path

from kubernetes import config
from kubernetes.client import ApiException
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import NotFoundError

ROOT = Path(__file__).parents[2]
API_VERSIONS = {
    "ClusterRole": "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding": "rbac.authorization.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "EndpointSlice": "discovery.k8s.io/v1",
    "Job": "batch/v1",
    "Lease": "coordination.k8s.io/v1",
    "ModelEndpoint": "kvroute.dev/v1alpha1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "ReplicaSet": "apps/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "RoutedModel": "kvroute.dev/v1alpha1",
}


def condition(resource, kind):
    """One of a resource's status conditions, or an empty dict."""
    conditions = (resource or {}).get("status", {}).get("conditions", [])
    return next((entry for entry in conditions if entry["type"] == kind), {})


def run(*argv, stdin=None, check=True):
    argv = [str(argument) for argument in argv]
    result = subprocess.run(argv, input=stdin or "", capture_output=True, text=True, cwd=ROOT)
    assert not (check and result.returncode), f"{argv} failed:\n{result.stdout}{result.stderr}"
    return result


class Kube:
    """Reads go through the API client: starting kubectl for each poll would starve the pods."""

    def __init__(self, discovery_cache):
        self._client = DynamicClient(config.new_client_from_config(), str(discovery_cache))

    def kubectl(self, *arguments, stdin=None, check=True):
        return run("kubectl", *arguments, stdin=stdin, check=check)

    def helm(self, *arguments, check=True):
        return run("helm", *arguments, check=check)

    def apply(self, *manifests):
        listing = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "-f", "-", stdin=json.dumps(listing))

    def get(self, kind, name, namespace=None):
        try:
            return self._call("get", self._resource(kind), name=name, namespace=namespace)
        except NotFoundError:
            return None

    def list(self, kind, namespace=None, selector=None):
        resource = self._resource(kind)
        return self._call("get", resource, namespace=namespace, label_selector=selector)["items"]

    def patch(self, kind, name, namespace, merge_patch, status=False):
        resource = self._resource(kind)
        return self._call(
            "patch",
            resource.subresources["status"] if status else resource,
            name=name,
            namespace=namespace,
            body=merge_patch,
            content_type="application/merge-patch+json",
        )

    def delete(self, kind, name, namespace=None):
        """Returns at once, without waiting for the object to go."""
        try:
            self._call("delete", self._resource(kind), name=name, namespace=namespace)
        except NotFoundError:
            return

    def http(self, pod, port, path, body=None):
        """JSON from a pod's port, through the API server. With a body it is a POST."""
        metadata = pod["metadata"]
        url = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}:{port}/proxy"
        try:
            response = self._client.request(
                "get" if body is None else "post", url + path, body=body, serialize=False
            )
        except ApiException as error:
            raise AssertionError(f"{metadata['name']}{path}: {error.status} {error.body}") from None
        return json.loads(response.read())

    def _resource(self, kind):
        return self._client.resources.get(api_version=API_VERSIONS.get(kind, "v1"), kind=kind)

    def _call(self, verb, resource, **arguments):
        response = getattr(self._client, verb)(resource, serialize=False, **arguments)
        return json.loads(response.read())
