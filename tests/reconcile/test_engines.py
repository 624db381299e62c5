"""What each engine is started with, and which specs are refused for contradicting themselves."""

import json

import pytest

from kvroute_operator.engines import LAUNCHERS
from kvroute_operator.manifests import worker
from kvroute_operator.manifests.spec_hash import spec_hash
from kvroute_operator.quantities import amount
from kvroute_operator.spec import InvalidSpecError
from support.routed_models import Cluster, containers, env, manifests, model, value

GIB = 2**30
GPU = "nvidia.com/gpu"
WORKER = "Deployment", "qwen-worker"


def engine(part="worker", **spec):
    return containers(model(**spec), part)["engine"]


def trtllm_options(**spec):
    template = manifests(model(engine="trtllm", **spec))[WORKER]["spec"]["template"]
    return json.loads(template["metadata"]["annotations"]["files.kvroute.dev/trtllm.yaml"])


def in_template(fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "engine", **fields}]}}}


def limit(count):
    return {"resources": {"limits": {GPU: count}}}


@pytest.mark.parametrize(
    ("name", "given", "gpus", "ranks", "ours"),
    [
        ("vllm", limit("4"), 4, 1, "--tensor-parallel-size 4"),
        ("vllm", in_template(limit(4)), 4, 1, "--tensor-parallel-size 4"),
        ("vllm", {"args": ["-tp", "4"]}, 4, 1, ""),
        ("vllm", {"args": ["--tensor_parallel_size=2", "-dp", "3"]}, 6, 3, ""),
        ("vllm", {"gpus": 4, "args": ["-pp=2"]}, 4, 1, "--tensor-parallel-size 2"),
        ("vllm", {"args": ["--tensor-parallel", "4"]}, 4, 1, ""),
        ("vllm", {"gpus": 0, "args": ["-tp", "2"]}, 0, 1, ""),
        ("sglang", {"args": ["--tp", "4"]}, 4, 1, ""),
        ("sglang", {"gpus": 8, "args": ["--dp-size", "2"]}, 8, 2, "--tp-size 4"),
        ("sglang", {"gpus": 8, "args": ["--attn-dp-size=8"]}, 8, 8, "--tp-size 8"),
        ("sglang", {"args": ["--attn-dp-size", "4"]}, 4, 4, "--tp-size 4"),
        (
            "sglang",
            {"gpus": 8, "dataParallel": 8, "args": ["--enable-dp-attention"]},
            *(8, 8, "--tp-size 8 --attn-dp-size 8"),
        ),
        ("trtllm", {"gpus": 4, "args": ["--pp_size", "2"]}, 4, 1, "--tp_size 2"),
        ("trtllm", {"engineConfig": {"tensor_parallel_size": 8}}, 8, 1, "--tp_size 8"),
        ("mocker", {"args": ["--dp-size", "3"]}, 0, 3, ""),
    ],
)
def test_gpus_parallelism_and_the_sidecars_ranks_agree(name, given, gpus, ranks, ours):
    pod = containers(model(engine=name, worker=given), "worker")
    assert int(pod["engine"]["resources"].get("limits", {}).get(GPU, 0)) == gpus
    assert value(pod["sidecar"], "--dp-size") == str(ranks)
    args = pod["engine"]["args"]
    added = [each for each in args if each.endswith("size") and each not in given.get("args", ())]
    assert " ".join(f"{flag} {value(pod['engine'], flag)}" for flag in added) == ours
    assert "--enable-dp-attention" not in args


def tier(size="200Gi", **more):
    return {"worker": {"hostCache": size, **more}}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"worker": {"gpus": 2, **limit(4)}}, "gpus is 2, but resources has 4"),
        ({"worker": {"gpus": 4, "args": ["-tp", "2"]}}, "has 4 GPUs, but its parallelism needs 2"),
        ({"worker": {"gpus": 4, "args": ["-tp=4", "-pp=2"]}}, "needs 8"),
        ({"worker": {"dataParallel": 2, "args": ["-dp", "4"]}}, "dataParallel is 2"),
        ({"worker": {"args": ["-tp", "2"]}, "prefill": {"gpus": 4}}, "prefill: a worker has 4"),
        ({"engine": "sglang", "worker": {"gpus": 4, "args": ["--attn-dp-size=3"]}}, "not divide"),
        (
            {"engine": "sglang", "worker": {"args": ["--enable-dp-attention", "--dp", "2"]}},
            "set dataParallel",
        ),
        ({"worker": {"args": ["--kv-offloading-size=8"]}, "prefill": {}}, "use hostCache"),
        ({"worker": {"args": ["--nnodes", "2"]}}, "nodes is 1, but args has --nnodes 2"),
        ({"worker": {"nodes": 2, "args": ["-n", "4"]}}, "nodes is 2"),
        ({"engine": "trtllm", **tier(args=["--config", "/a.yaml"])}, "would override hostCache"),
        (
            {"engine": "trtllm", **tier(engineConfig={"kv_cache_config": {"host_cache_size": 1}})},
            "would override hostCache",
        ),
        (tier(200), "give it a unit"),
        (tier("500m"), "give it a unit"),
        (tier(-1), "give it a unit"),
        (tier(args=["--kv-transfer-config", "{}"]), "would override hostCache"),
        (tier(resources={"limits": {"memory": "64Gi"}}), "limits.memory is 64Gi"),
        (tier(resources={"requests": {"memory": "0.1T"}}), "requests.memory is 0.1T"),
        (tier(**in_template({"resources": {"limits": {"memory": "9Gi"}}})), "limits.memory is 9Gi"),
        ({"engine": "sglang", **tier("2G", gpus=4)}, "at least 1G for each GPU"),
    ],
)
def test_a_spec_that_contradicts_itself_is_refused(spec, cause):
    with pytest.raises(InvalidSpecError, match=cause):
        manifests(model(**spec))


def test_workers_that_run_such_a_spec_are_left_to_run():
    live, routed = Cluster().children, model(worker={"gpus": 4, "args": ["-tp", "2"]})
    live[WORKER]["metadata"]["annotations"][worker.SPEC_HASH_ANNOTATION] = spec_hash(routed, "both")
    assert manifests(routed, live)[WORKER]["spec"]["template"] == live[WORKER]["spec"]["template"]


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_new_default_image_waits_for_a_change_and_never_parts_two_pools(name, monkeypatch):
    def images(cluster, **change):
        cluster.reconcile(**change)
        made = filter(None, map(cluster.seen.deployment, ("worker", "prefill")))
        return {each["spec"]["template"]["spec"]["containers"][0]["image"] for each in made}

    launcher = LAUNCHERS[name]
    new, old = launcher.image, launcher.earlier_images[-1]
    with monkeypatch.context() as released:
        released.setattr(launcher, "image", old)
        whole, split = Cluster(engine=name), Cluster(engine=name, prefill={})
    assert images(whole) == images(split) == {old}
    assert images(whole, worker={"gpus": 2}) == {new}
    assert images(split, prefill={"gpus": 4}) == images(split, worker={"gpus": 2}) == {old}
    assert images(split, worker={"image": new}) == {new}


def test_vllm_shares_its_host_tier_among_its_ranks():
    container = engine(**tier(gpus=4, dataParallel=2))
    connector = json.loads(value(container, "--kv-transfer-config"))
    assert connector["kv_connector"] == "OffloadingConnector"
    assert connector["kv_connector_extra_config"] == {
        "cpu_bytes_to_use": 100 * GIB,
        "self_describing_kv_events": True,
    }
    assert container["resources"]["requests"] == {"cpu": "5", "memory": "232Gi"}


@pytest.mark.parametrize(("part", "size"), [("worker", 200 * GIB), ("prefill", 400 * 10**9)])
def test_vllm_keeps_its_hand_offs_beside_a_host_tier(part, size):
    container = engine(part, **tier(), prefill={"hostCache": "400G"})
    both = json.loads(value(container, "--kv-transfer-config"))
    assert both["kv_connector"] == "MultiConnector"
    nixl, host = both["kv_connector_extra_config"]["connectors"]
    assert nixl["kv_connector"] == "NixlConnector"
    assert host["kv_connector_extra_config"]["cpu_bytes_to_use"] == size


def test_sglang_has_a_host_tier_for_each_gpu_but_none_when_it_only_decodes():
    spec = {"engine": "sglang", "prefill": {}, **tier(gpus=4)}
    prefill, decode = engine("prefill", **spec), engine(**spec)
    assert "--enable-hierarchical-cache" in prefill["args"]
    assert value(prefill, "--hicache-size") == "53"
    assert not [each for each in decode["args"] if "hicache" in each or "hierarchical" in each]
    assert decode["resources"]["requests"]["memory"] == "32Gi"


def test_the_other_engines_host_tiers():
    assert trtllm_options(**tier(gpus=2))["kv_cache_config"]["host_cache_size"] == 100 * GIB
    mocker = engine(engine="mocker", **tier("128Gi"))
    assert value(mocker, "--host-cache-tokens") == str(2**20)
    assert amount(mocker["resources"]["requests"]["memory"]) < GIB
    off = engine("prefill", **tier(), prefill={"hostCache": 0})
    assert "Offloading" not in value(off, "--kv-transfer-config")


def test_trtllm_takes_prompts_longer_than_a_step():
    assert trtllm_options()["enable_chunked_prefill"] is True


def test_responses_are_stored_only_on_request_and_then_in_one_place():
    vllm = engine(worker={"storeResponses": True, "dataParallel": 2})
    assert env(vllm)["VLLM_ENABLE_RESPONSES_API_STORE"] == value(vllm, "--api-server-count") == "1"
    assert "VLLM_ENABLE_RESPONSES_API_STORE" not in env(engine())
    sglang = engine(engine="sglang", worker={"storeResponses": True})
    assert "--enable-response-store" in sglang["args"]


@pytest.mark.parametrize(
    ("image", "renders"),
    [(None, True), ("hub:5000/vllm:v0.32.0-cu13", True), ("vllm:v0.9.2", False), ("own:1", False)],
)
def test_vllm_is_asked_for_its_render_routes_if_it_has_them(image, renders):
    assert ("--enable-scale-out" in engine(worker={"image": image})["args"]) == renders


def test_a_revision_is_the_models_and_not_another_tokenizers():
    for name in ("vllm", "sglang"):
        assert value(engine(engine=name, revision="abc"), "--revision") == "abc"
    assert trtllm_options(revision="abc")["tokenizer_revision"] == "abc"
    assert "--tokenizer-revision" not in engine(revision="abc")["args"]
    assert value(engine(revision="abc", tokenizer="other/one"), "--tokenizer-revision") == "main"


@pytest.mark.parametrize(
    ("text", "number"), [("1.5Gi", 1.5 * GIB), ("2e3", 2000), ("2E", 2e18), ("500m", 0.5), ("x", 0)]
)
def test_quantities(text, number):
    assert amount(text) == number
