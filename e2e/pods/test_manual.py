"""The manual's pages that need a cluster, followed as written in the namespace `default`."""

import pytest

from harness import chart
from harness.waiting import wait_for
from support.manual import ROOT, follow

GUIDES = ["coding-agents", "existing-engines", "roll-out-a-model", "one-endpoint", "adapters"]


@pytest.fixture(autouse=True)
def tidied(kube):
    """A page that fails halfway leaves its pods, whose processors the next test needs."""
    yield
    kube.kubectl("delete", "rmodel,mendpoint,deployment,replicaset", "--all")
    ours = "app.kubernetes.io/name=kvroute"
    kube.kubectl("delete", "pod", "--selector", ours, "--now", "--wait=false")
    wait_for(lambda: not kube.list("Pod", "default", ours), "the page's pods to go")


def test_the_tutorial(kube, restore_chart, tmp_path):
    kube.helm("uninstall", chart.RELEASE, "--namespace", chart.NAMESPACE, "--wait")
    try:
        follow(ROOT / "docs/start/kubernetes.md", tmp_path)
    finally:
        kube.helm("uninstall", chart.RELEASE, "--ignore-not-found")


@pytest.mark.full
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide(tmp_path, page):
    follow(ROOT / f"docs/guides/{page}.md", tmp_path)
