"""Changes that take several steps, and the status along the way."""

import copy

import pytest

from kvroute_common.status import PoolStatus, RoutingHealth, WorkerStatus
from kvroute_operator.planning.problems import waits_for_volumes
from kvroute_operator.planning.report import events, hit_rate, report
from kvroute_operator.status import Status
from support.routed_models import Cluster

EVERYTHING = "worker", "router", "nats"
OVERDUE = [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]


def reported(cluster, old=None, time="then"):
    return report(cluster.seen, cluster.plan, old or Status(), 1, time)


def state(status, kind):
    return status.condition(kind).status, status.condition(kind).reason


def kstatus(status):
    """As Flux reads it."""
    holding = {each.type for each in status.conditions if each.status == "True"}
    if {"Reconciling", "Stalled"} & holding:
        return "InProgress" if "Reconciling" in holding else "Failed"
    return "Current" if "Ready" in holding else "InProgress"


def test_gitops_tools_can_tell_a_rollout_from_a_stall_and_from_rest():
    cluster = Cluster(replicas=2).roll_out(*EVERYTHING)
    tell(cluster, [0, 0])
    serving = reported(cluster)
    assert kstatus(serving) == "Current"
    cluster.roll_out("worker", replicas=3, updatedReplicas=1)
    assert kstatus(reported(cluster, serving)) == "InProgress"
    cluster.roll_out("worker", replicas=3, updatedReplicas=1, conditions=OVERDUE)
    stalled = reported(cluster, serving)
    assert (kstatus(stalled), state(stalled, "Ready")) == ("Failed", ("True", "Serving"))
    assert [event.reason for event in events(serving, stalled)] == ["Stalled"]
    cluster.reconcile(replicas=0)
    assert kstatus(reported(cluster.roll_out("worker"), stalled)) == "Current"


def tell(cluster, hits, **figures):
    """Both routers report workers with these unique hits."""
    workers = tuple(
        WorkerStatus(worker=f"worker-{i}", url="", unique_hit_tokens=tokens)
        for i, tokens in enumerate(hits)
    )
    status = PoolStatus(router="r", workers=workers, **figures)
    cluster.reports = {"router-0": status, "router-1": status}


def test_workers_become_decoders_only_once_a_prefill_worker_is_ready():
    cluster = Cluster(engine="sglang").roll_out(*EVERYTHING)
    routers = copy.deepcopy(cluster.seen.deployment("router"))
    cluster.reconcile(prefill={})
    cluster.reconcile()
    assert (cluster.role(), cluster.role("prefill")) == ("both", "prefill")
    cluster.roll_out("prefill").reconcile()
    assert cluster.role() == "decode"
    cluster.roll_out("prefill", readyReplicas=0).reconcile()
    assert cluster.role() == "decode"
    assert cluster.seen.deployment("router") == routers


def test_the_prefill_pool_outlives_the_last_draining_decoder():
    cluster = Cluster(prefill={}).roll_out("prefill", *EVERYTHING)
    (draining,) = cluster.seen.pods("worker")
    assert not cluster.reconcile(prefill=None).obsolete
    assert cluster.role() == "both"
    assert not cluster.reconcile().obsolete
    draining["metadata"]["deletionTimestamp"] = "now"
    cluster.roll_out("worker").pods.append(draining)
    assert not cluster.reconcile().obsolete
    cluster.pods.remove(draining)
    assert [name for _, name in cluster.reconcile().obsolete] == ["qwen-prefill"] * 4


def test_scaling_down_ranks_the_pods_and_waits_for_a_rollout():
    cluster = Cluster(replicas=3).roll_out(*EVERYTHING)
    tell(cluster, [50, 0, 900])
    assert not cluster.reconcile().deletion_costs
    cluster.roll_out("worker", updatedReplicas=1).reconcile(replicas=2)
    assert cluster.seen.progress("worker").desired == 3
    assert "scaling down waits" in reported(cluster).condition("RolledOut").message
    costs = cluster.roll_out("worker").reconcile().deletion_costs
    assert cluster.seen.progress("worker").desired == 2
    assert sorted(costs, key=costs.get) == ["worker-1", "worker-0", "worker-2"]


def test_a_stalled_rollout_does_not_block_scaling_down():
    cluster = Cluster(replicas=3).roll_out("worker", updatedReplicas=1, conditions=OVERDUE)
    cluster.reconcile(replicas=2)
    assert cluster.seen.progress("worker").desired == 2


def test_both_pools_sleep_and_wake_together():
    policy = {"minReplicas": 0, "maxReplicas": 4, "idleSeconds": 10}
    cluster = Cluster(autoscaling=policy, prefill={"autoscaling": policy})
    cluster.roll_out("prefill", *EVERYTHING)

    def sizes():
        return [cluster.seen.progress(part).desired for part in ("worker", "prefill")]

    tell(cluster, [0], idle_seconds=99)
    cluster.reconcile(now=0)
    awake = reported(cluster)
    cluster.reports["router-1"] = None
    cluster.reconcile(now=20)
    assert sizes() == [1, 1]
    tell(cluster, [0], idle_seconds=99)
    cluster.reconcile(now=22)
    asleep = reported(cluster.roll_out("worker", "prefill"), awake)
    assert (sizes(), state(asleep, "Ready")) == ([0, 0], ("True", "Asleep"))
    assert next(events(awake, asleep)).message == "from 1 to 0 workers: no request for 10 s"
    tell(cluster, [], queued_requests=50)
    cluster.reconcile(now=24)
    assert (sizes(), state(reported(cluster, asleep), "Ready")) == ([1, 1], ("True", "Waking"))


def test_ready_takes_every_pod_at_first_and_then_only_one():
    cluster = Cluster(replicas=2).roll_out("router", "nats").roll_out("worker", readyReplicas=1)
    tell(cluster, [0])
    assert reported(cluster).condition("Ready").message == "1 of 2 worker pods ready"
    assert state(reported(cluster.roll_out("worker")), "Ready") == ("False", "Starting")
    tell(cluster, [0, 0])
    serving = reported(cluster)
    assert state(serving, "Ready") == ("True", "Serving")
    assert reported(cluster, serving, "later") == serving
    assert not list(events(serving, serving))
    degraded = reported(cluster.roll_out("worker", readyReplicas=1), serving)
    assert (state(degraded, "Ready")[0], state(degraded, "RolledOut")[0]) == ("True", "False")
    assert reported(cluster.roll_out("worker", readyReplicas=0), serving).ready_replicas == 0
    assert state(reported(cluster, serving), "Ready")[0] == "False"


def waiting(reason, message="", **fields):
    state = {"waiting": {"reason": reason, "message": message}}
    container = {"name": "engine", "image": "bad:1", "restartCount": 0, "state": state, **fields}
    return {"containerStatuses": [container]}


NO_GPU = {
    "conditions": [
        {"type": "PodScheduled", "reason": "Unschedulable", "message": "1 Insufficient gpu."}
    ]
}
KILLED = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "message": "a user's prompt"}}


@pytest.mark.parametrize(
    ("pod_status", "reason", "naming"),
    [
        (waiting("ErrImagePull"), "ImagePullFailed", "bad:1"),
        (waiting("ImagePullBackOff"), "ImagePullFailed", "bad:1"),
        (waiting("CreateContainerConfigError", 'secret "hf" not found'), "MissingSecret", '"hf"'),
        (waiting("CrashLoopBackOff", lastState=KILLED), "CrashLoop", "OOMKilled, exit code 137"),
        (NO_GPU, "Unschedulable", "Insufficient gpu"),
    ],
)
def test_a_pod_that_does_not_come_up_is_explained(pod_status, reason, naming):
    cluster = Cluster().roll_out("router", "nats").roll_out("worker", readyReplicas=0)
    cluster.seen.pods("worker")[0]["status"] = pod_status
    status = reported(cluster)
    assert state(status, "Ready") == state(status, "RolledOut") == ("False", reason)
    assert naming in status.condition("Ready").message
    assert "prompt" not in status.condition("Ready").message
    assert [event[:2] for event in events(Status(), status)] == [("Warning", reason)]


def test_a_rollout_with_no_spare_gpu_stalls_and_says_what_to_set():
    cluster = Cluster(replicas=2).roll_out(*EVERYTHING)
    tell(cluster, [0, 0])
    serving = reported(cluster)
    cluster.roll_out("worker", replicas=3, updatedReplicas=1, conditions=OVERDUE)
    cluster.seen.pods("worker")[0]["status"] = NO_GPU
    status = reported(cluster, serving)
    assert (state(status, "Ready")[0], state(status, "RolledOut")) == ("True", ("False", "Stalled"))
    assert "rollout.maxSurge" in status.condition("RolledOut").message
    cluster.seen.pods("worker")[1]["metadata"]["deletionTimestamp"] = "now"
    assert "cannot be scheduled" not in reported(cluster).condition("RolledOut").message
    cluster.reconcile(rollout={"maxSurge": 0})
    strategy = cluster.seen.deployment("worker")["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_events_are_read_only_for_pods_that_could_lack_a_volume():
    def pod(reason, source):
        return {"metadata": {}, "spec": {"volumes": [{source: {}}]}, "status": waiting(reason)}

    assert waits_for_volumes(pod("ContainerCreating", "secret"))
    assert not waits_for_volumes(pod("ContainerCreating", "emptyDir"))
    assert not waits_for_volumes(pod("ErrImagePull", "secret"))


def test_one_unhealthy_router_decides_cache_routing_and_silence_is_unknown():
    cluster = Cluster().roll_out(*EVERYTHING)
    cluster.reports = {"router-0": None, "router-1": None}
    silent = reported(cluster)
    assert (state(silent, "CacheRouting")[0], silent.hit_rate) == ("Unknown", None)
    assert state(silent, "Ready")[0] == "True"
    tell(cluster, [0])
    assert state(reported(cluster), "CacheRouting") == ("True", "Exact")
    wrong = RoutingHealth(False, "WrongTokenizer", "our tokens differ")
    cluster.reports["router-1"] = PoolStatus(router="r", cache_routing=wrong)
    assert state(reported(cluster), "CacheRouting") == ("False", "WrongTokenizer")


def test_caches_that_are_too_small_are_a_condition_with_the_routers_advice():
    cluster = Cluster().roll_out(*EVERYTHING)
    enough, outgrown = RoutingHealth(True, "Enough"), RoutingHealth(False, "Outgrown", "add 3")
    cluster.reports = {f"router-{n}": PoolStatus(router="r", cache_room=enough) for n in (0, 1)}
    assert state(reported(cluster), "CacheRoom") == ("True", "Enough")
    cluster.reports["router-1"] = PoolStatus(router="r", cache_room=outgrown)
    status = reported(cluster)
    assert state(status, "CacheRoom") == ("False", "Outgrown")
    assert status.condition("CacheRoom").message == "add 3"


def test_a_routers_trouble_with_keys_is_a_condition_from_then_on():
    cluster = Cluster().roll_out(*EVERYTHING)
    tell(cluster, [0], credentials=RoutingHealth(True, "Valid"))
    assert reported(cluster).condition("Credentials") is None
    tell(cluster, [0], credentials=RoutingHealth(False, "BadKeyLines", "line 2"))
    bad = reported(cluster)
    assert state(bad, "Credentials") == ("False", "BadKeyLines")
    tell(cluster, [0], credentials=RoutingHealth(True, "Valid"))
    assert state(reported(cluster, bad), "Credentials") == ("True", "Valid")


def test_a_new_operator_keeps_the_status_until_it_has_asked_the_routers():
    cluster = Cluster().roll_out(*EVERYTHING)
    tell(cluster, [0], actual_hit_rate=0.5)
    before = reported(cluster)
    cluster.reports = {}
    assert reported(cluster, before, "later") == before


def test_the_hit_rate_is_weighted_by_tokens():
    busy = PoolStatus(router="a", actual_hit_rate=0.9, prompt_tokens_per_second=300)
    quiet = PoolStatus(router="b", predicted_hit_rate=0.5, prompt_tokens_per_second=100)
    assert hit_rate([busy, quiet, PoolStatus(router="c")]) == "80%"
