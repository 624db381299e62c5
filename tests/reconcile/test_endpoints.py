"""Endpoints, gateways and live adapters, as plans."""

import json
from dataclasses import replace

import msgspec
import pytest

from kvroute_common.status import PoolStatus, RoutingHealth, WorkerStatus
from kvroute_operator import kinds
from kvroute_operator.planning.observed import Observed, Ref
from kvroute_operator.planning.plan import make_plan
from kvroute_operator.planning.problems import Blocked
from kvroute_operator.planning.report import report, report_failure
from kvroute_operator.runtime.owners import read_owner
from kvroute_operator.runtime.store import Store, key_of
from kvroute_operator.status import Status
from kvroute_router.config import RouterConfig
from kvroute_router.models_file import read_catalog
from support.routed_models import SETTINGS, Cluster, containers, manifests, model

SQL = [{"name": "sql", "path": "org/sql"}]
GATEWAY = {"parentRefs": [{"name": "public", "namespace": "gateways"}]}


def owners(endpoint=None, secret_uid="s", **models):
    """The endpoint `llm` and the models on it, by name, as the reconciler reads them."""
    store, stored = Store(), {}
    specs = {name: {"model": name, "endpoint": "llm", **spec} for name, spec in models.items()}
    for name, spec in {"llm": endpoint or {}, **specs}.items():
        kind = kinds.ENDPOINT if name == "llm" else kinds.MODEL
        metadata = {"namespace": "team", "name": name, "uid": f"{name}-uid", "resourceVersion": "1"}
        live = {"metadata": metadata, "spec": spec, "status": {"natsSecretUid": secret_uid}}
        store.put(kind, live)
        stored[name] = key_of(kind, live)
    return {n: read_owner(store, key, store.owner(key), SETTINGS, "s") for n, key in stored.items()}


def test_a_router_reads_every_setting_that_the_operator_writes(tmp_path):
    backends = [
        {"model": "a", "weight": 9},
        {"model": "b", "weight": 0},
        {"model": "c", "weight": 1},
    ]
    found = owners(
        {"routes": [{"name": "*", "backends": backends}, {"name": "x", "backends": backends[1:]}]},
        a={
            "adapters": SQL,
            "chatTemplate": "{{ ü }}",
            "autoscaling": {"minReplicas": 0, "maxReplicas": 1},
        },
        b={
            "modelVolume": {"claimName": "elsewhere"},
            "router": {"policy": "random", "args": ["--queue-seconds=7", "--no-learn-speed"]},
        },
    )
    for name, text in manifests(found["llm"])["ConfigMap", "llm-models"]["data"].items():
        (tmp_path / name).write_text(text.replace("/etc/kvroute/config", str(tmp_path)))
    catalog = read_catalog((tmp_path / "models.json").read_bytes(), RouterConfig())
    assert not catalog.bad_pools and not catalog.bad_routes
    a, b = catalog.pools["team_a"], catalog.pools["team_b"]
    assert (a.models, a.adapters, a.routing.wake_seconds) == (("a",), ("sql",), 600)
    assert (a.chat_template.read_text(), a.discover_dns.name) == ("{{ ü }}", "a-worker.team.svc")
    assert (b.policy, b.routing.queue_seconds, b.routing.learn_speed) == ("random", 7, False)
    assert (b.tokenizer, b.tokenizer_optional) == (None, True)
    shares = {name: [(s.pool, s.weight) for s in each] for name, each in catalog.routes.items()}
    assert shares == {"*": [("team_a", 9), ("team_b", 0)]}


def test_models_change_nothing_of_an_endpoint_but_its_file():
    empty, full = manifests(owners()["llm"]), manifests(owners(a={"adapters": SQL}, b={})["llm"])
    assert [ref for ref in full if full[ref] != empty[ref]] == [("ConfigMap", "llm-models")]
    assert {each["metadata"]["labels"]["kvroute.dev/endpoint"] for each in full.values()} == {"llm"}


def test_a_model_on_an_endpoint_has_only_workers_which_can_reach_its_bus():
    found = owners(a={})
    own, shared = manifests(found["a"]), manifests(found["llm"])
    assert {ref.name for ref in own} == {"a-worker"}
    env = {each["name"]: each for each in containers(found["a"], "worker")["sidecar"]["env"]}
    assert env["KVROUTE_NATS"]["value"] == "nats://llm-nats.team.svc:4222"
    secret = env["KVROUTE_NATS_PASSWORD"]["valueFrom"]["secretKeyRef"]["name"]
    assert secret == found["llm"].secret_name

    def admits(policy, deployment):
        labels = deployment["spec"]["template"]["metadata"]["labels"].items()
        peers = [peer for rule in policy["spec"]["ingress"] for peer in rule.get("from", ())]
        return any(
            p["podSelector"]["matchLabels"].items() <= labels for p in peers if "podSelector" in p
        )

    assert admits(shared["NetworkPolicy", "llm-nats"], own["Deployment", "a-worker"])
    assert admits(own["NetworkPolicy", "a-worker"], shared["Deployment", "llm-router"])


def test_an_engine_key_that_the_endpoint_lacks_is_refused():
    keyed = {"worker": {"apiKeySecretRef": {"name": "key"}}}
    with pytest.raises(Blocked):
        owners(a=keyed)
    assert owners({"engineApiKeySecretRef": {"name": "key"}}, a=keyed)


def test_a_moving_model_keeps_its_routers_until_the_endpoint_has_its_workers():
    class Moving(Cluster):
        front = None

        @property
        def seen(self):
            if self.front is None:
                return super().seen
            moved = replace(model(**self.spec), endpoint=self.front.model)
            return Observed(moved, self.children, self.pods, self.reports, endpoint=self.front)

    def rolled_out():
        return report(cluster.seen, cluster.plan, Status(), 1, "").condition("RolledOut")

    cluster, endpoint = Moving().roll_out("worker", "router", "nats"), owners()["llm"]
    before = dict(cluster.children)
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    router = {"metadata": {"name": "shared", "labels": endpoint.labels("router")}, "status": ready}
    cluster.front = Observed(endpoint, {}, [router])
    cluster.reconcile(endpoint="llm")
    cluster.roll_out("worker").reports["shared"] = PoolStatus(router="shared")
    cluster.reconcile()
    assert rolled_out().reason == "Moving"
    assert all(cluster.children[ref] == before[ref] for ref in before if ref.name != "qwen-worker")
    cluster.reports["shared"] = PoolStatus(router="s", workers=(WorkerStatus(worker="w", url=""),))
    cluster.reconcile()
    assert {ref.name for ref in cluster.children} == {"qwen-worker", "qwen"}
    assert cluster.children["Service", "qwen"]["spec"]["selector"] == endpoint.selector("router")
    del cluster.children["Service", "qwen"]
    assert Ref("Service", "qwen") not in map(Ref.of, cluster.reconcile().manifests)


def test_a_model_whose_pool_no_router_runs_is_not_ready():
    cluster, health = Cluster(), RoutingHealth(False, "PoolNotRunning", "there is no key 'x'")
    cluster.roll_out("worker", "router", "nats")
    cluster.reports["router-0"] = PoolStatus(router="", ready=False, cache_routing=health)
    ready = report(cluster.seen, cluster.plan, Status(), 1, "").condition("Ready")
    assert (ready.status, ready.message) == ("False", health.message)


def templates(cluster):
    return [cluster.seen.deployment(part)["spec"]["template"] for part in ("worker", "router")]


@pytest.mark.parametrize(
    "spec", [{"engine": "mocker"}, {"adapters": []}, {"engine": "sglang", "adapters": []}]
)
def test_adapters_change_with_no_new_pod(spec):
    cluster = Cluster(**spec).roll_out("worker", "router", "nats")
    before = templates(cluster)
    plan = cluster.reconcile(adapters=SQL)
    assert (
        json.loads(cluster.children["ConfigMap", "qwen-adapters"]["data"]["adapters.json"]) == SQL
    )
    assert set(plan.config_stamps) == {"worker-0", "router-0", "router-1"}
    assert templates(cluster) == before
    cluster.reconcile(adapters=None)
    assert templates(cluster) == before


def test_workers_that_were_given_their_adapters_at_start_stay_until_those_change(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("kvroute_operator.engines.base.Launcher.loads_adapters", False)
        cluster = Cluster(adapters=SQL)
    before = templates(cluster)[0]
    cluster.reconcile()
    assert templates(cluster)[0] == before
    cluster.reconcile(adapters=[{"name": "sql", "path": "org/next"}])
    assert "--adapters-file" in json.dumps(templates(cluster)[0])


def test_workers_that_cannot_load_adapters_roll_and_get_them_at_start():
    cluster = Cluster()
    before = templates(cluster)[0]
    cluster.reconcile(adapters=SQL)
    assert templates(cluster)[0] != before
    ranked = containers(model(adapters=SQL, worker={"dataParallel": 2}), "worker")
    assert {"sql=org/sql", "--max-loras"} <= set(ranked["engine"]["args"])
    assert "--adapters-file" not in ranked["sidecar"]["args"]


def test_a_rollout_is_complete_only_when_every_worker_has_the_adapters():
    def reason(*loaded):
        workers = tuple(WorkerStatus(worker="w", url="", adapters=each) for each in loaded)
        cluster.reports["router-0"] = PoolStatus(router="r", workers=workers)
        return report(cluster.seen, cluster.plan, Status(), 1, "").condition("RolledOut").reason

    cluster = Cluster(adapters=SQL).roll_out("worker", "router", "nats")
    assert (reason(("sql",), ()), reason(("sql",), None)) == ("LoadingAdapters", "Complete")


def test_a_gateway_gets_a_route_with_no_timeout_and_for_a_picker_a_pool():
    (rule,) = manifests(model(gateway=GATEWAY))["HTTPRoute", "qwen"]["spec"]["rules"]
    assert rule == {"backendRefs": [{"name": "qwen", "port": 8000}], "timeouts": {"request": "0s"}}
    picking = model(gateway=GATEWAY | {"mode": "picker"})
    made = manifests(picking)
    (backend,) = made["HTTPRoute", "qwen"]["spec"]["rules"][0]["backendRefs"]
    pool = made[backend["kind"], backend["name"]]["spec"]
    assert pool["selector"] == made["Deployment", "qwen-worker"]["spec"]["selector"]
    (port,) = made["Service", pool["endpointPickerRef"]["name"]]["spec"]["ports"]
    assert f"--picker-port {port['port']}" in " ".join(
        containers(picking, "router")["router"]["args"]
    )
    for part in ("router", "worker"):
        assert "gateways" in msgspec.json.encode(made["NetworkPolicy", f"qwen-{part}"]).decode()


def test_a_missing_crd_is_reported_and_holds_up_nothing_else():
    seen = Observed(model(gateway=GATEWAY), unserved_kinds=frozenset({"HTTPRoute"}))
    plan = make_plan(seen, {}, 0)
    assert set(map(Ref.of, plan.manifests)) == set(manifests(model()))
    assert report(seen, plan, Status(), 1, "").condition("Gateway").reason == "MissingCRD"


def test_a_model_that_is_applied_with_its_endpoint_waits_and_has_not_failed():
    with pytest.raises(Blocked) as blocked:
        owners(secret_uid="", a={})
    status = report_failure(blocked.value.problem, Status(), 1, "")
    assert [each.type for each in status.conditions if each.status == "True"] == ["Reconciling"]
