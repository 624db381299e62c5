"""Endpoints and gateways on a real API server. No pod runs."""

import json

import pytest

from harness.endpoint import Endpoint
from harness.kube import condition
from harness.model import Model, names
from harness.operators import children, wait_until_applied
from harness.waiting import wait_for

pytestmark = pytest.mark.full

PARENTS = {"parentRefs": [{"name": "public", "namespace": "gateways"}]}


def stand_in_crd(group, kind):
    """It takes any fields. The Gateway API's own CRDs are not part of this project."""
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.lower()}s.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
        },
    }


GATEWAY_CRDS = [
    stand_in_crd("gateway.networking.k8s.io", "HTTPRoute"),
    stand_in_crd("inference.networking.k8s.io", "InferencePool"),
]


def test_models_come_and_go_and_no_router_changes(kube, namespace, release):
    operator = release.start().wait_until_leading()
    first = Model(kube, namespace, "v1", {"endpoint": "llm"})
    first.wait_for_condition("Ready", "False", naming="EndpointNotFound")
    assert not children(kube, namespace)
    endpoint = Endpoint(kube, namespace, "llm")
    wait_for(lambda: first.pods("worker"), "the model's worker")
    wait_for(lambda: first.get()["status"].get("url") == endpoint.url, "the endpoint's URL")
    assert names(kube.list("Deployment", namespace)) == {"llm-router", "llm-nats", "v1-worker"}

    endpoint.route("chat", v1=90, v2=10)
    endpoint.wait_for_condition("RoutesResolved", "False", naming="v2")
    Model(kube, namespace, "v2", {"endpoint": "llm"})
    endpoint.wait_for_condition("RoutesResolved", "True")
    first.change(adapters=[{"name": "sql", "path": "org/sql"}])
    wait_for(lambda: endpoint.models_file()["pools"][0].get("adapter") == ["sql"], "the adapter")
    assert len(endpoint.models_file()["routes"][0]["backends"]) == 2
    kube.delete("RoutedModel", "v2", namespace)
    wait_for(lambda: len(endpoint.models_file()["pools"]) == 1, "the model to leave")

    operator.wait_until_quiet(first)
    assert len(kube.list("ReplicaSet", namespace, "kvroute.dev/model!=v2")) == 3
    operator.relay.writes.clear()
    kube.patch("ModelEndpoint", "llm", namespace, {"metadata": {"labels": {"team": "a"}}})
    operator.assert_writes_nothing(namespace, seconds=3)


def test_the_operator_runs_without_the_gateway_api_and_takes_it_up_later(kube, namespace, release):
    def made(kind, name):
        found = kube.kubectl("get", kind, name, "-n", namespace, "-o", "json", check=False)
        return not found.returncode and json.loads(found.stdout)

    operator = release.start("--resync-seconds=2").wait_until_leading()
    model = Model(kube, namespace, "chat", {"gateway": PARENTS | {"mode": "picker"}})
    endpoint = Endpoint(kube, namespace, "llm", {"gateway": PARENTS | {"hostnames": ["a.example"]}})
    for each in (model, endpoint):
        each.wait_for_condition("Gateway", "False", naming="no CRD for")
    assert model.deployment("router")
    kube.apply(*GATEWAY_CRDS)
    try:
        wait_for(lambda: made("httproute", "llm") and made("inferencepool", "chat"), "routes")
        model.wait_for_condition("Gateway", "Unknown")
        verdict = {"type": "Accepted", "status": "False", "reason": "NotAllowedByListeners"}
        verdict |= {"message": "no", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        parent = {"parentRef": {"name": "public"}, "controllerName": "example.com/gateway"}
        patch = json.dumps({"status": {"parents": [parent | {"conditions": [verdict]}]}})
        model.kubectl(
            "patch", "httproute/chat", "--subresource=status", "--type=merge", "-p", patch
        )
        model.wait_for_condition("Gateway", "False", naming="NotAllowedByListeners")

        operator.wait_until_quiet(model)
        operator.relay.writes.clear()
        kube.patch("RoutedModel", "chat", namespace, {"metadata": {"labels": {"team": "a"}}})
        operator.assert_writes_nothing(namespace, seconds=3)
        model.change(gateway=None)
        wait_until_applied(model)
        assert not made("httproute", "chat") and not made("inferencepool", "chat")
        assert not condition(model.get(), "Gateway")
    finally:
        kube.kubectl("delete", "crd", *names(GATEWAY_CRDS))
    # Its watches are refused now, so it exits for the kubelet to start it again.
    wait_for(lambda: operator.has_exited, "the operator to exit")
    release.start().wait_until_leading()
    endpoint.wait_for_condition("Gateway", "False", naming="no CRD for")
