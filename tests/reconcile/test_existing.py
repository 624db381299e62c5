"""A model in front of pods that are not ours."""

import pytest

from kvroute_common.status import PoolStatus, WorkerStatus
from kvroute_operator.planning.report import report
from kvroute_operator.status import Status
from support.routed_models import Cluster, containers, manifests, model

EXISTING = {"selector": {"app": "my-vllm"}, "port": 8080}


def test_only_two_services_select_the_users_pods():
    made = manifests(model(existing=EXISTING))
    theirs = {ref: each["spec"] for ref, each in made.items() if "my-vllm" in str(each)}
    assert {ref: spec.get("publishNotReadyAddresses") for ref, spec in theirs.items()} == {
        ("Service", "qwen-worker"): True,
        ("Service", "qwen-ready"): None,
    }
    assert all(spec["selector"] == EXISTING["selector"] for spec in theirs.values())
    deployments = {name for kind, name in made if kind == "Deployment"}
    assert deployments == {"qwen-watcher", "qwen-router", "qwen-nats"}


def test_the_watcher_and_routers_use_the_users_port_and_may_reach_the_bus():
    routed = model(existing=EXISTING)
    for part in ("watcher", "router"):
        assert "qwen-worker.team.svc:8080" in " ".join(containers(routed, part)[part]["args"])
    made = manifests(routed)
    labels = made["Deployment", "qwen-watcher"]["spec"]["template"]["metadata"]["labels"]
    peers = made["NetworkPolicy", "qwen-nats"]["spec"]["ingress"][0]["from"]
    assert any(peer["podSelector"]["matchLabels"].items() <= labels.items() for peer in peers)


def serving(*states):
    cluster = Cluster(existing=EXISTING).roll_out("watcher", "router", "nats")
    workers = tuple(WorkerStatus(worker=str(n), url="", state=s) for n, s in enumerate(states))
    cluster.reports = {f"router-{n}": PoolStatus(router="r", workers=workers) for n in range(2)}
    return cluster


@pytest.mark.parametrize(
    ("states", "reason", "ready"),
    [
        ((), "NoPods", 0),
        (("unhealthy",), "NoEngineAnswers", 0),
        (("ready", "ready", "draining"), "Serving", 2),
        (("ready", "unhealthy"), "Serving", 1),
    ],
)
def test_the_status_counts_what_the_routers_found(states, reason, ready):
    cluster = serving(*states)
    status = report(cluster.seen, cluster.plan, Status(), 1, "now")
    assert (status.condition("Ready").reason, status.ready_replicas) == (reason, ready)


def test_routing_is_not_called_exact_before_any_engine_has_been_listened_to():
    status, found = Status(), []
    for states in ((), ("ready",), ("ready",)):
        cluster = serving(*states)
        status = report(cluster.seen, cluster.plan, status, 1, "now")
        found.append(status.condition("CacheRouting").status)
    assert found == ["Unknown", "Unknown", "True"]


def test_a_new_operator_keeps_the_status_until_it_has_asked_the_routers():
    cluster = serving("ready")
    status = report(cluster.seen, cluster.plan, Status(), 1, "now")
    cluster.reports = {}
    assert report(cluster.seen, cluster.plan, status, 1, "later") == status


@pytest.mark.parametrize(("states", "done"), [(("ready", "unhealthy"), True), ((), False)])
def test_a_pod_of_the_users_that_never_answers_does_not_hold_up_gitops(states, done):
    cluster = serving(*states)
    status = report(cluster.seen, cluster.plan, Status(), 1, "now")
    assert status.condition("Reconciling").status == str(not done)
