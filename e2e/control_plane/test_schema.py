"""What the API server and Helm accept, with no operator running."""

import json

import pytest

from harness.kube import ROOT

SECRET = {"name": "secret"}
REFUSED = {
    "spec.model": {"model": "--help"},
    "spec.engine": {"engine": "ollama"},
    "spec.replicas": {"replicas": -1},
    "spec.replica": {"replica": 2},
    "spec.servedModelName": {"servedModelName": "$(HF_TOKEN)"},
    "spec.adapters[1]": {"adapters": [{"name": "a", "path": "x"}, {"name": "a", "path": "y"}]},
    "spec.adapters": {"engine": "trtllm", "adapters": [{"name": "a", "path": "x"}]},
    "spec.modelVolume.path": {"modelVolume": {"claimName": "models", "path": "a/../.."}},
    "spec.worker.args": {"worker": {"args": ["--port=9"]}},
    "spec.worker.gpus": {"worker": {"gpus": 3, "dataParallel": 2}},
    "spec.worker.dataParallel": {"engine": "trtllm", "worker": {"dataParallel": 2}},
    "spec.worker.apiKeySecretRef": {"engine": "trtllm", "worker": {"apiKeySecretRef": SECRET}},
    "spec.worker.engineConfig": {"worker": {"engineConfig": {"a": 1}}},
    "spec.worker.resources.limits.memory": {"worker": {"resources": {"limits": {"memory": "8GB"}}}},
    "spec.prefill.gpus": {"worker": {"dataParallel": 2}, "prefill": {"gpus": 3}},
    "spec.router.policy": {"router": {"policy": "--help"}},
    "spec.worker.hostCache": {"worker": {"hostCache": "200GB"}},
    "spec.worker.storeResponses": {
        "engine": "sglang",
        "worker": {"storeResponses": True},
        "prefill": {},
    },
    "spec.autoscaling.maxReplicas": {"autoscaling": {"minReplicas": 1}},
    "spec.autoscaling.minReplicas": {"autoscaling": {"minReplicas": 3, "maxReplicas": 2}},
    "spec.autoscaling.targetKvUsage": {"autoscaling": {"maxReplicas": 2, "targetKvUsage": 80}},
    "spec.router.apiKeySecretRef": {"endpoint": "llm", "router": {"apiKeySecretRef": SECRET}},
    "spec.gateway.mode": {"prefill": {}, "gateway": {"parentRefs": [SECRET], "mode": "picker"}},
    "spec.existing.selector": {"existing": {"selector": {}}},
    "spec.autoscaling": {"existing": {"selector": {"a": "b"}}, "autoscaling": {"maxReplicas": 2}},
    "spec.worker.cacheVolume": {
        "existing": {"selector": {"a": "b"}},
        "worker": {"cacheVolume": {"claimName": "cache"}},
    },
    "spec.revision": {"revision": "v2", "modelVolume": {"claimName": "models"}},
    "spec.allowFrom": {"allowFrom": {"clients": []}, "networkPolicy": False},
    "spec.allowFrom.clients": {"allowFrom": {"clients": []}, "endpoint": "llm"},
    "spec.nats.url": {"nats": {"url": "nats://user:password@bus:4222"}},
}


def test_every_example_is_valid(kube):
    accepted = kube.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "examples")
    assert len(accepted.stdout.splitlines()) >= len(list((ROOT / "examples").iterdir())) >= 6


@pytest.mark.parametrize("field", REFUSED)
def test_a_bad_spec_is_refused_with_the_name_of_its_field(kube, field):
    manifest = {
        "apiVersion": "kvroute.dev/v1alpha1",
        "kind": "RoutedModel",
        "metadata": {"name": "bad"},
        "spec": {"model": "example/small", **REFUSED[field]},
    }
    arguments = "create", "--dry-run=server", "-f", "-"
    result = kube.kubectl(*arguments, stdin=json.dumps(manifest), check=False)
    assert result.returncode != 0
    assert f"{field}:" in result.stderr or f'"{field}"' in result.stderr, result.stderr


def test_the_chart_refuses_a_misspelt_value(kube):
    kube.helm("lint", "--strict", "charts/kvroute")
    result = kube.helm("template", "charts/kvroute", "--set=image.tga=1", check=False)
    assert result.returncode != 0
    assert "tga" in result.stderr
