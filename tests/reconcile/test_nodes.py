"""Workers that span nodes: their pods, and how they start, fail, roll and scale as one."""

import json
import random
import re
import subprocess
from dataclasses import replace

import pytest

from kvroute.main import load_command
from kvroute_common.status import PoolStatus, WorkerStatus
from kvroute_operator.manifests.model import NODE_RANK_LABEL, WORKER_LABEL
from kvroute_operator.planning.observed import Ref
from kvroute_operator.planning.plan import make_plan
from kvroute_operator.planning.problems import problems
from kvroute_operator.spec import InvalidSpecError
from support.processes import free_port
from support.routed_models import SETTINGS, Cluster, env, manifests, model, value
from support.waiting import until

LEADER = "$(WORKER_NAME)-0.qwen-worker.team.svc"


def template(routed, rank, worker="qwen-worker-1"):
    return manifests(routed)["Deployment", f"{worker}-{rank}"]["spec"]["template"]


def parts(routed, rank):
    pod = template(routed, rank)["spec"]
    return {each["name"]: each for each in pod["containers"] + pod.get("initContainers", [])}


def test_only_the_leader_serves_and_followers_find_it_by_name():
    overlay = {"spec": {"initContainers": [{"name": "sidecar", "env": []}]}}
    given = {"nodes": 2, "gpus": 8, "storeResponses": True, "podTemplate": overlay}
    routed = model(worker=given)
    leader, follower = parts(routed, 0), parts(routed, 1)
    assert (set(leader), set(follower)) == ({"engine", "sidecar"}, {"engine"})
    for engine, address in ((leader["engine"], "$(POD_IP)"), (follower["engine"], LEADER)):
        assert value(engine, "--tensor-parallel-size") == "16"
        assert engine["resources"]["limits"] == {"nvidia.com/gpu": 8}
        assert (value(engine, "--nnodes"), value(engine, "--master-addr")) == ("2", address)
        assert ("--headless" in engine["args"]) == (address == LEADER)
        assert ("--api-server-count" in engine["args"]) == ("readinessProbe" in engine)
    assert value(leader["sidecar"], "--events-bind") == "tcp://127.0.0.1:5700"
    made = manifests(routed)
    for rank, service in enumerate(["qwen-worker", "qwen-worker-follower"]):
        pod = template(routed, rank)
        assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (
            f"qwen-worker-1-{rank}",
            service,
        )
        selecting = [
            name
            for (kind, name), each in made.items()
            if kind == "Service"
            and each["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        ]
        assert selecting == [service]


@pytest.mark.parametrize(
    ("engine", "given", "nodes_of_ranks"),
    [
        ("vllm", {"nodes": 2, "gpus": 2, "dataParallel": 4}, [0, 0, 1, 1]),
        ("vllm", {"nodes": 4, "gpus": 8, "dataParallel": 2}, [0, 2]),
        ("sglang", {"nodes": 2, "gpus": 2, "dataParallel": 4}, [0, 0, 1, 1]),
        ("sglang", {"nodes": 4, "gpus": 8, "dataParallel": 2, "args": ["--pp-size=2"]}, [0, 1]),
    ],
)
def test_the_leaders_sidecar_follows_the_ranks_on_other_nodes(engine, given, nodes_of_ranks):
    routed = model(engine=engine, worker=given)
    sidecar, follower = parts(routed, 0)["sidecar"], parts(routed, 1)["engine"]
    assert value(sidecar, "--events-bind") == "tcp://0.0.0.0:5700"
    assert value(sidecar, "--rank-hosts").split(",") == [
        f"$(WORKER_NAME)-{node}.qwen-worker-follower.team.svc" if node else "127.0.0.1"
        for node in nodes_of_ranks
    ]
    events = json.loads(value(follower, "--kv-events-config"))
    assert events["endpoint"] == f"tcp://{LEADER}:5700"
    assert events["replay_endpoint"] == "tcp://$(POD_IP):5800"


def test_sglang_spans_nodes_with_one_tensor_parallel_group():
    routed = model(engine="sglang", worker={"nodes": 2, "gpus": 8, "dataParallel": 16})
    engine = parts(routed, 1)["engine"]
    assert value(engine, "--tp-size") == value(engine, "--attn-dp-size") == "16"
    assert value(engine, "--dist-init-addr") == f"{LEADER}:29501"
    assert "--dp-size" not in engine["args"]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "mocker"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_kubelet_can_fill_in_every_variable(engine, rank):
    for container in parts(
        model(engine=engine, worker={"nodes": 2, "dataParallel": 2}), rank
    ).values():
        known = set()
        for name, text in [*env(container).items(), ("", container["args"])]:
            assert set(re.findall(r"\$\((\w+)\)", str(text))) <= known
            known.add(name)
        if container["command"][0] == "kvroute":
            command = load_command(container["command"][1])
            command.make_parser(command.context_class(command)).parse_args(list(container["args"]))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"nodes": 2, "gpus": 8, "args": ["-tp", "8"]}, "has 16 GPUs, but its parallelism needs 8"),
        ({"nodes": 2, "gpus": 3, "dataParallel": 3}, "spread evenly"),
        ({"nodes": 2, "args": ["-r", "0"]}, "set by the operator"),
    ],
)
def test_parallelism_counts_every_node(given, cause):
    with pytest.raises(InvalidSpecError, match=cause):
        manifests(model(worker=given))


def test_gang_schedulers_are_told_which_pods_belong_together():
    labels = {"kueue.x-k8s.io/queue-name": "gpus", "applicationId": "$(WORKER_NAME)"}
    overlay = {"metadata": {"labels": labels}, "spec": {"schedulerName": "volcano"}}
    routed = model(replicas=2, worker={"nodes": 3, "podTemplate": overlay})
    for worker in ("qwen-worker-1", "qwen-worker-2"):
        assert manifests(routed)["PodGroup", worker]["spec"] == {"minMember": 3}
        for rank in range(3):
            metadata = template(routed, rank, worker)["metadata"]
            labels, annotations = metadata["labels"], metadata["annotations"]
            assert labels["kueue.x-k8s.io/pod-group-name"] == labels["applicationId"] == worker
            assert annotations["kueue.x-k8s.io/pod-group-total-count"] == "3"
            assert annotations["scheduling.k8s.io/group-name"] == worker


def test_a_long_name_gives_valid_host_names():
    made = manifests(model("a" * 200, worker={"nodes": 12}, prefill={"nodes": 2}))
    assert max(len(name) for _, name in made) == 63
    assert sum(kind == "Deployment" for kind, _ in made) == 12 + 2 + 2


class Nodes(Cluster):
    """Plays the Deployment controller and the kubelets, for workers of several pods."""

    def __init__(self, **spec):
        super().__init__(**{"replicas": 2, "worker": {"nodes": 2}, **spec})

    def deployments(self, worker=None):
        labelled = [each for each in self.children.values() if each["kind"] == "Deployment"]
        return [each for each in labelled if worker_of(each) and worker in (None, worker_of(each))]

    @property
    def workers(self):
        return sorted({int(worker_of(each).rpartition("-")[2]) for each in self.deployments()})

    def start(self, *numbers):
        """Their pods become ready, and those of deleted workers finish draining."""
        alive = {worker_of(each) for each in self.deployments()}
        self.pods = [pod for pod in self.pods if worker_of(pod) in alive | {None}]
        for number in numbers or self.workers:
            for deployment in self.deployments(f"qwen-worker-{number}"):
                if not deployment["status"]:
                    deployment["status"] = {"readyReplicas": 1, "availableReplicas": 1}
                    self.pods.append(running(deployment))
        self.reconcile()
        return self

    def pod(self, number, rank):
        name = f"qwen-worker-{number}-{rank}-x"
        return next(pod for pod in self.pods if pod["metadata"]["name"] == name)

    @property
    def progress(self):
        return self.seen.progress("worker")


def worker_of(live):
    return live["metadata"]["labels"].get(WORKER_LABEL)


def running(deployment):
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    engine = {"name": "engine", "restartCount": 0, "state": {"running": {}}}
    status = {"conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [engine]}
    name = f"{labels[WORKER_LABEL]}-{labels[NODE_RANK_LABEL]}-x"
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def restart(pod):
    pod["status"]["containerStatuses"][0]["restartCount"] += 1


def test_a_worker_counts_once_and_only_when_whole():
    cluster = Nodes().start(1)
    assert cluster.progress[:4] == (2, 2, 2, 1)
    assert cluster.start().progress.complete
    cluster.pod(2, 1)["status"]["conditions"] = []
    assert cluster.progress.ready == 1


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "mishap",
    [
        restart,
        lambda pod: pod["metadata"].update(deletionTimestamp="now"),
        lambda pod: pod["metadata"].update(name="its-replacement"),
        lambda pod: pod["status"].update(phase="Failed"),
        lambda pod: pod["status"]["containerStatuses"][0].update(state={"terminated": {}}),
    ],
)
def test_the_loss_of_one_engine_replaces_its_whole_worker(mishap, rank):
    cluster = Nodes().start()
    mishap(cluster.pod(1, rank))
    assert cluster.progress.ready == 1
    cluster.reconcile()
    assert cluster.workers == [2, 3]
    assert cluster.start().progress.complete


def test_a_worker_that_has_never_served_is_left_to_the_kubelet_and_says_why():
    cluster = Nodes(replicas=1)
    cluster.pods = [running(each) for each in cluster.deployments()]
    cluster.pod(1, 0)["status"]["conditions"] = []
    cluster.reconcile()
    cluster.pod(1, 1)["status"]["containerStatuses"][0] |= {
        "restartCount": 3,
        "state": {"terminated": {"exitCode": 1}},
    }
    cluster.reconcile()
    assert cluster.workers == [1]
    (problem,) = problems(cluster.seen, "worker")
    assert (problem.reason, "qwen-worker-1-1-x" in problem.message) == ("CrashLoop", True)


@pytest.mark.parametrize("seed", range(12))
def test_a_rollout_keeps_to_its_surge_and_ends(seed):
    chance, surge, replicas = random.Random(seed), seed % 3, 1 + seed % 4
    cluster = Nodes(replicas=replicas, rollout={"maxSurge": surge}).start()
    cluster.reconcile(worker={"nodes": chance.choice([2, 3]), "args": ["--new"]})
    for _ in range(200):
        assert len(cluster.workers) <= replicas + surge
        assert cluster.progress.ready >= replicas - (surge == 0)
        if cluster.progress.complete:
            break
        cluster.start(chance.choice(cluster.workers))
    assert cluster.workers == list(range(replicas + 1, 2 * replicas + 1))
    assert cluster.progress.complete


def test_a_rollout_that_fails_keeps_the_old_workers_and_can_be_reverted():
    cluster = Nodes().start()
    for _ in range(3):
        cluster.reconcile(worker={"nodes": 2, "args": ["--broken"]})
    assert (cluster.workers, cluster.progress.ready) == ([1, 2, 3], 2)
    cluster.reconcile(worker={"nodes": 2})
    assert (cluster.workers, cluster.progress.complete) == ([1, 2], True)


def test_scaling_down_removes_the_coldest_worker():
    cluster = Nodes(replicas=3).start()
    told = tuple(
        WorkerStatus(worker=f"qwen-worker-{number}-0-x", url="", unique_hit_tokens=hits)
        for number, hits in ((1, 900), (2, 5), (3, 700))
    )
    cluster.reports = {"router": PoolStatus(router="router", workers=told)}
    cluster.reconcile(replicas=2)
    assert cluster.workers == [1, 3]
    cluster.reconcile(replicas=0)
    assert (cluster.workers, cluster.progress.complete) == ([], True)


def test_a_new_operator_keeps_the_workers_and_makes_more_like_them():
    cluster = Nodes(replicas=1).start()
    upgraded = replace(SETTINGS, image="kvroute:2")
    seen = replace(cluster.seen, model=model(settings=upgraded, replicas=2, worker={"nodes": 2}))
    made = {Ref.of(each): each for each in make_plan(seen, {}, 0).manifests}
    first = "Deployment", "qwen-worker-1-0"
    assert made[first]["spec"] == cluster.children[first]["spec"]
    (sidecar,) = made["Deployment", "qwen-worker-2-0"]["spec"]["template"]["spec"]["initContainers"]
    assert sidecar["image"] == SETTINGS.image


def test_old_workers_serve_until_those_of_another_number_of_nodes_do():
    cluster = Nodes(worker={}).roll_out("worker")
    cluster.reconcile(worker={"nodes": 2})
    assert cluster.start(1).seen.deployment("worker")
    assert (cluster.progress.ready, cluster.progress.complete) == (3, False)
    assert not cluster.start().seen.deployment("worker")
    cluster.reconcile(worker={})
    assert (cluster.workers, cluster.progress.ready) == ([1, 2], 2)
    cluster.roll_out("worker", availableReplicas=2).reconcile()
    assert not [name for _, name in cluster.children if "follower" in name or "-1-" in name]


async def test_mockers_serve_and_fail_as_one_and_the_hook_waits_for_the_leader(processes):
    port, flags = free_port(), ["--nnodes", 2, "--master-port", free_port()]
    leader = processes.kvroute("mocker", "--port", port, *flags)
    await until(lambda: "waiting for 2 nodes" in leader.log, "the leader to wait")
    assert "serving" not in leader.log
    follower = processes.kvroute("mocker", "--node-rank", 1, *flags)
    leader.wait_for_port(port)
    engine = parts(model(engine="mocker", worker={"nodes": 2}), 1)["engine"]
    argv = [*engine["lifecycle"]["preStop"]["exec"]["command"][:-1], str(port)]
    hook = processes.spawn("hook", argv, {"LEADER_HOST": "127.0.0.1"}).popen
    with pytest.raises(subprocess.TimeoutExpired):
        hook.wait(1.5)
    follower.popen.kill()
    assert (leader.popen.wait(30), hook.wait(30)) == (1, 0)
    assert "a follower has gone" in leader.log
