"""The last release's own image and chart beside today's, and then the upgrade from it."""

import os
from pathlib import Path

import pytest

from harness import chart
from harness.chats import assert_chats_hit_their_caches
from harness.client import chat_request, new_chat
from harness.model import names
from harness.waiting import holds, wait_for

pytestmark = pytest.mark.full

RELEASED_IMAGE = f"{chart.IMAGE_REPOSITORY}:e2e-released"
WORKER = {"args": ["--speedup", "0.5"]}


@pytest.fixture(scope="module", autouse=True)
def released_operator(kube):
    source = Path(os.environ["KVROUTE_E2E_RELEASE"])
    chart.install(kube, RELEASED_IMAGE, source=source / "charts/kvroute")


def images(model, component):
    specs = (pod["spec"] for pod in model.pods(component))
    return {
        c["image"] for spec in specs for c in spec["containers"] + spec.get("initContainers", [])
    }


def assert_routes_exactly(client, model):
    assert_chats_hit_their_caches(client, model.wait_until_settled(), chats=3)
    model.wait_for_condition("CacheRouting", "True", naming="Exact")


def test_released_routers_follow_todays_sidecars(client, module_namespace):
    sidecar = {"spec": {"initContainers": [{"name": "sidecar", "image": chart.IMAGE}]}}
    worker = WORKER | {"image": chart.IMAGE, "podTemplate": sidecar}
    model = module_namespace.deploy("ahead", replicas=2, worker=worker, router={"replicas": 1})
    assert_routes_exactly(client, model)
    assert (images(model, "worker"), images(model, "router")) == ({chart.IMAGE}, {RELEASED_IMAGE})
    # A new router has only snapshots to go by.
    messages = new_chat()
    home, routers = client.chat(model, messages)["worker"], names(model.pods("router"))
    model.restart("router")
    model.wait_until_replaced("router", routers)
    model.wait_until_settled().wait_until_indexed(messages, home)
    model.kubectl("delete", "rmodel/ahead")


def test_an_upgrade_restarts_no_worker_and_new_routers_follow_released_sidecars(
    kube, client, module_namespace
):
    def workers():
        return {
            (pod["metadata"]["uid"], status["restartCount"])
            for pod in model.pods("worker")
            for kind in ("containerStatuses", "initContainerStatuses")
            for status in pod["status"][kind]
        }

    adapters = [{"name": "sql", "path": "example/sql"}]
    model = module_namespace.deploy("chat", replicas=2, worker=WORKER, adapters=adapters)
    assert_routes_exactly(client, model)
    before, messages = workers(), new_chat()
    home = client.chat(model, messages)["worker"]
    with client.load(*(chat_request(model, new_chat(20), count) for count in (4, 100))) as load:
        load.wait_for_more()
        crds = kube.helm("show", "crds", "charts/kvroute").stdout
        kube.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=crds)
        chart.install(kube)
        wait_for(lambda: images(model, "router") == {chart.IMAGE}, "routers of the new image")
        model.wait_until_settled()
        load.wait_for_more()
    holds(lambda: workers() == before, "the same workers", seconds=5)
    assert images(model, "worker") == {RELEASED_IMAGE}
    model.wait_until_indexed(messages, home)
    assert_routes_exactly(client, model)
