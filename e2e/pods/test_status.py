"""A model that cannot start says why, and starts once the cause is gone."""

import pytest

from harness import chart

pytestmark = pytest.mark.full

MISSING_IMAGE = "localhost/no-such-engine:1"
CAUSES = {
    "bad-image": ({"worker": {"image": MISSING_IMAGE}}, MISSING_IMAGE),
    "no-gpu": ({"worker": {"gpus": 1}}, "nvidia.com/gpu"),
    "crash-loop": ({"worker": {"args": ["--no-such-flag"]}}, "CrashLoop"),
    "no-secret": ({"hfTokenSecretRef": {"name": "hub-token"}}, "hub-token"),
}


@pytest.fixture(scope="module")
def broken(module_namespace):
    return {
        name: module_namespace.deploy(name, router={"replicas": 1}, **spec)
        for name, (spec, _) in CAUSES.items()
    }


@pytest.mark.parametrize("name", CAUSES)
def test_the_ready_condition_names_the_cause(broken, name):
    broken[name].wait_for_condition("Ready", "False", naming=CAUSES[name][1])


def test_models_start_once_the_cause_is_gone(broken, module_namespace):
    broken["no-secret"].wait_for_condition("Ready", "False", naming="hub-token")
    module_namespace.apply("Secret", "hub-token", stringData={"token": "made-up"})
    broken["bad-image"].change(worker={"image": chart.IMAGE})
    broken["no-secret"].wait_for_condition("Ready", "True")
    broken["bad-image"].wait_for_condition("Ready", "True")
