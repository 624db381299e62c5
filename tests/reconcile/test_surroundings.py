"""Pods that fit meshes, OpenShift, balancers, quotas and the cluster autoscaler."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kvroute_operator.manifests.engine import DRAIN_DIR
from kvroute_operator.manifests.pods import SAFE_TO_EVICT
from support.processes import free_port
from support.routed_models import SETTINGS, containers, env, manifests, model, pod_spec, value

PARTS = "worker", "router", "nats"
GATEWAY = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}


def volume_at(routed, path):
    mounts = containers(routed, "worker")["engine"]["volumeMounts"]
    (mount,) = [each for each in mounts if f"{path}/".startswith(f"{each['mountPath']}/")]
    assert not mount.get("readOnly")
    return next(v for v in pod_spec(routed, "worker")["volumes"] if v["name"] == mount["name"])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "mocker"])
@pytest.mark.parametrize("variable", ["HOME", "HF_HOME"])
def test_downloads_outlive_the_container_or_with_a_claim_the_pod(engine, variable):
    kept = model(engine=engine, worker={"cacheVolume": {"claimName": "cache"}})
    for routed, source in ((model(engine=engine), "emptyDir"), (kept, "persistentVolumeClaim")):
        assert source in volume_at(routed, env(containers(routed, "worker")["engine"])[variable])


def test_a_cache_that_the_user_mounts_in_roots_home_stays_in_use():
    mount = {"name": "hub", "mountPath": "/root/.cache/huggingface"}
    template = {"spec": {"containers": [{"name": "engine", "volumeMounts": [mount]}]}}
    engine = containers(model(worker={"podTemplate": template}), "worker")["engine"]
    assert not {"HOME", "HF_HOME"} & set(env(engine))


def test_the_cluster_may_choose_every_containers_user():
    routed = model(settings=replace(SETTINGS, arbitrary_user=True))
    for part in PARTS:
        for container in containers(routed, part).values():
            context = container["securityContext"]
            assert not {"runAsUser", "runAsGroup"} & set(context)
            assert (context["runAsNonRoot"], context["capabilities"]) == (True, {"drop": ["ALL"]})
    assert containers(model(), "nats")["nats"]["securityContext"]["runAsUser"] == 10001


def test_rdma_comes_with_the_right_to_lock_memory():
    routed = model(worker={"rdma": {"resource": "rdma/ib", "count": 2}}, prefill={})
    engine = containers(routed, "prefill")["engine"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 2}
    assert engine["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}


@pytest.mark.parametrize("part", ["worker", "router"])
def test_scratch_volumes_do_not_pin_a_node(part):
    template = manifests(model())["Deployment", f"qwen-{part}"]["spec"]["template"]
    scratch = [each["name"] for each in template["spec"]["volumes"] if "emptyDir" in each]
    assert template["metadata"]["annotations"][SAFE_TO_EVICT].split(",") == scratch


def test_a_mesh_is_told_of_every_port_that_is_called_by_pod_ip_or_speaks_first():
    made = manifests(model(settings=replace(SETTINGS, mesh="sidecar")))
    ports = [port for part in PARTS for port in made["Service", f"qwen-{part}"]["spec"]["ports"]]
    assert {(each["port"], each["appProtocol"]) for each in ports} == {
        (number, "tcp") for number in (8000, 9100, 9000, 4222)
    }
    assert ("Service", "qwen-router") not in manifests(model())


def peers(routed, part, port):
    """Those of each rule that names the port. None is anyone."""
    rules = manifests(routed)["NetworkPolicy", f"qwen-{part}"]["spec"]["ingress"]
    return [r.get("from") for r in rules if port in [each["port"] for each in r.get("ports", ())]]


def test_the_ambient_tunnel_is_open_to_those_who_may_reach_a_port():
    routed = model(settings=replace(SETTINGS, mesh="ambient"))
    assert peers(routed, "nats", 15008) == peers(routed, "nats", 4222)
    assert peers(routed, "worker", 15008) == peers(routed, "worker", 8000) + peers(
        routed, "worker", 9100
    )
    assert "169.254.7.127/32" in str(manifests(routed)["NetworkPolicy", "qwen-worker"])
    assert not peers(model(), "worker", 15008)


def test_the_user_chooses_who_reaches_the_public_and_engine_ports():
    routed = model(allowFrom={"clients": [GATEWAY], "engines": [GATEWAY]})
    assert peers(routed, "router", 8000) == [[GATEWAY]]
    assert peers(routed, "worker", 8000) == [[*peers(model(), "worker", 8000)[0], GATEWAY]]
    assert peers(model(), "router", 8000) == [None]
    assert peers(model(allowFrom={"clients": []}), "router", 8000) == []


@pytest.mark.parametrize(
    "router", [{"shutdownDelaySeconds": 120}, {"args": ["--shutdown-delay-seconds", "120"]}]
)
def test_a_longer_shutdown_delay_lengthens_the_grace_period(router):
    routed = model(router=router)
    assert value(containers(routed, "router")["router"], "--shutdown-delay-seconds") == "120"
    assert pod_spec(routed, "router")["terminationGracePeriodSeconds"] == 120 + 300 + 30


def test_an_old_worker_stays_until_cached_dns_has_the_new_one():
    spec = manifests(model(rollout={"deadlineSeconds": 10}))["Deployment", "qwen-worker"]["spec"]
    assert 30 < spec["minReadySeconds"] < spec["progressDeadlineSeconds"]


@pytest.mark.parametrize("in_template", [False, True])
def test_routers_reach_the_hub_as_the_engines_do_and_get_a_core(in_template):
    names = "HF_ENDPOINT", "https_proxy", "HUGGING_FACE_HUB_TOKEN", "NCCL_DEBUG"
    given = {"env": [{"name": name, "value": "x"} for name in names]}
    template = {"podTemplate": {"spec": {"containers": [{"name": "engine", **given}]}}}
    router = containers(model(worker=template if in_template else given), "router")["router"]
    assert [env(router).get(name) for name in names] == ["x", "x", "x", None]
    assert router["resources"]["requests"]["cpu"] == "1"


def test_nats_can_be_placed_and_a_plug_in_policy_chosen():
    overlay = {"spec": {"nodeSelector": {"pool": "cpu"}}}
    routed = model(natsPodTemplate=overlay, router={"policy": "my-policy"})
    assert pod_spec(routed, "nats")["nodeSelector"] == {"pool": "cpu"}
    assert value(containers(routed, "router")["router"], "--policy") == "my-policy"


@pytest.mark.parametrize(("limit", "request_"), [("500m", "500m"), ("2", "1")])
def test_a_default_request_never_exceeds_a_limit_in_a_pod_template(limit, request_):
    router = {"name": "router", "resources": {"limits": {"cpu": limit}}}
    routed = model(router={"podTemplate": {"spec": {"containers": [router]}}})
    assert containers(routed, "router")["router"]["resources"]["requests"]["cpu"] == request_


@pytest.mark.parametrize(
    "source", ["/data/llama", "llama", "s3://b/llama", "org/repo:Q4_K_M", "org/repo/q4.gguf"]
)
def test_routers_are_not_told_to_read_what_only_workers_can(source):
    assert "--tokenizer" not in containers(model(model=source), "router")["router"]["args"]
    told = containers(model(model=source, tokenizer="org/base"), "router")["router"]
    assert value(told, "--tokenizer") == "org/base"


def test_only_a_tokenizer_that_the_user_named_can_stop_a_router(processes):
    def start(**spec):
        args = containers(model(**spec), "router")["router"]["args"]
        told = args[args.index("--tokenizer") : args.index("--policy")]
        port = free_port()
        flags = "--min-workers", 0, "--port", port, "--admin-port", free_port()
        flags += "--nats", f"nats://127.0.0.1:{free_port()}"
        return processes.kvroute("router", *told, *flags), port

    unreadable = {"modelVolume": {"claimName": "models", "path": "no-such-folder"}}
    router, port = start(**unreadable)
    router.wait_for_port(port)
    router, _ = start(**unreadable, tokenizer="/models/no-such-folder")
    assert router.popen.wait(30) == 1
    assert "--tokenizer-optional" in containers(model(), "router")["router"]["args"]


def arguments(*args, **spec):
    return {"worker": {"args": args}, **spec}


@pytest.mark.parametrize(
    ("spec", "source"),
    [
        ({"revision": "v2"}, "Qwen/Qwen3-8B@v2"),
        ({"revision": "v2", "tokenizer": "Qwen/Qwen3-8B"}, "Qwen/Qwen3-8B@v2"),
        (arguments("--revision=v2"), "Qwen/Qwen3-8B@v2"),
        (arguments("--tokenizer", "org/base", revision="v2"), "org/base"),
        (arguments("--tokenizer-path=org/base", engine="sglang"), "org/base"),
        (arguments("--tokenizer-revision=v3", tokenizer="org/base"), "org/base@v3"),
    ],
)
def test_routers_read_the_tokenizer_and_revision_that_the_engines_do(spec, source):
    assert value(containers(model(**spec), "router")["router"], "--tokenizer") == source


@pytest.mark.skipif(sys.platform != "linux", reason="the hook reads /proc")
@pytest.mark.parametrize(("engine", "nodes"), [("vllm", 1), ("sglang", 2), ("trtllm", 1)])
def test_an_engine_that_is_still_loading_is_signalled_only_once_it_would_notice(
    engine, nodes, processes, tmp_path
):
    """The kernel drops a signal for which a container's first process has no handler."""
    loaded = tmp_path / "loaded"
    script = (
        "import os, signal, sys, time\n"
        "while not os.path.exists(sys.argv[1]): time.sleep(0.01)\n"
        "signal.signal(signal.SIGTERM, print); time.sleep(60)"
    )
    pid = processes.spawn("engine", [sys.executable, "-c", script, str(loaded)]).popen.pid
    (tmp_path / "done").touch()
    made = manifests(model(engine=engine, worker={"nodes": nodes}))
    hooks = []
    for (kind, name), each in made.items():
        if kind == "Deployment" and "worker" in name:
            (container,) = each["spec"]["template"]["spec"]["containers"]
            argv = [
                word.replace("/proc/1/", f"/proc/{pid}/").replace(DRAIN_DIR, str(tmp_path))
                for word in container["lifecycle"]["preStop"]["exec"]["command"]
            ]
            argv = [str(free_port()) if word == "8000" else word for word in argv]
            hooks.append(processes.spawn(name, argv, {"LEADER_HOST": "127.0.0.1"}).popen)
    with pytest.raises(subprocess.TimeoutExpired):
        hooks[-1].wait(0.5)
    assert [hook.poll() for hook in hooks] == [None] * nodes
    loaded.touch()
    assert [hook.wait(30) for hook in hooks] == [0] * nodes
