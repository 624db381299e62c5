import copy
import json
import re
import socket
import subprocess
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kvroute.main import load_command
from kvroute_operator.command import DEFAULT_IMAGE, DEFAULT_NATS_IMAGE
from kvroute_operator.manifests import nats, worker
from kvroute_operator.manifests.model import child_name, label_value
from kvroute_operator.merge import merged
from kvroute_operator.schema.files import generated_files
from support.processes import free_port
from support.routed_models import (
    SETTINGS,
    Cluster,
    containers,
    env,
    manifests,
    model,
    pod_spec,
    value,
)
from support.waiting import until

ROOT = Path(__file__).parents[2]
SECRET = {"name": "secret"}
WORKER = "Deployment", "qwen-worker"


@pytest.mark.parametrize("path", generated_files())
def test_generated_files_are_current(path):
    current = (ROOT / path).read_text(encoding="utf-8") == generated_files()[path]
    assert current, "run `python -m kvroute_operator.schema`"


def test_the_crds_hold_no_null():
    """The server drops it, and Helm then finds a conflict with a CRD that kubectl applied."""
    assert not [path for path, text in generated_files().items() if ": null" in text]


def test_the_chart_the_command_and_the_makefile_agree_on_their_defaults():
    chart, values = (
        yaml.safe_load((ROOT / "charts/kvroute" / name).read_text())
        for name in ("Chart.yaml", "values.yaml")
    )
    assert chart["version"] == chart["appVersion"] == version("kvroute")
    assert values["nats"]["image"] == DEFAULT_NATS_IMAGE
    assert "{repository}:{tag}".format_map(values["image"]) == DEFAULT_IMAGE
    assert f"IMAGE ?= {DEFAULT_IMAGE}" in (ROOT / "Makefile").read_text().splitlines()


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("part", ["worker", "prefill", "router"])
def test_our_commands_have_every_flag_and_variable_that_their_pods_get(part, dialect):
    bus = dict.fromkeys(["userSecretRef", "credsSecretRef", "caSecretRef", "tlsSecretRef"], SECRET)
    routed = model(
        engine="mocker",
        adapters=[{"name": "sql", "path": "/models/sql"}],
        chatTemplate="{{ messages }}",
        worker={"args": [f"--engine={dialect}"], "apiKeySecretRef": SECRET, "hostCache": "1Gi"},
        router={"apiKeySecretRef": SECRET, "tlsSecretRef": SECRET},
        prefill={},
        nats={"url": "tls://bus:4222", "tlsFirst": True, **bus},
    )
    for container in containers(routed, part).values():
        command = load_command(container["command"][1])
        parser = command.make_parser(command.context_class(command))
        options, left_over, _ = parser.parse_args(list(container["args"]))
        assert not left_over
        assert options["engine"] == dialect
        assert options["log_format"] == "json"
        ours = {name for name in env(container) if name.startswith("KVROUTE_")}
        assert ours <= {parameter.envvar for parameter in command.params}


@pytest.mark.parametrize(
    ("engine", "tensor_flag", "data_flag"),
    [
        ("vllm", "--tensor-parallel-size", "--data-parallel-size"),
        ("sglang", "--tp-size", "--dp-size"),
    ],
)
def test_engine_and_sidecar_meet_on_loopback(engine, tensor_flag, data_flag):
    pod = containers(model(engine=engine, worker={"gpus": 8, "dataParallel": 2}), "worker")
    events = json.loads(value(pod["engine"], "--kv-events-config"))
    assert events["endpoint"] == value(pod["sidecar"], "--events-bind") == "tcp://127.0.0.1:5700"
    assert events["replay_endpoint"] == value(pod["sidecar"], "--replay")
    assert value(pod["engine"], tensor_flag) == "4"
    assert value(pod["engine"], data_flag) == value(pod["sidecar"], "--dp-size") == "2"
    assert pod["engine"]["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert not [field for field in pod["sidecar"] if field.endswith("Probe")]


def test_trtllm_gets_its_options_as_a_file():
    config = {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}
    routed = model(engine="trtllm", worker={"engineConfig": config}, prefill={})
    annotations = manifests(routed)[WORKER]["spec"]["template"]["metadata"]["annotations"]
    options = yaml.safe_load(annotations["files.kvroute.dev/trtllm.yaml"])
    assert options["kv_cache_config"]["free_gpu_memory_fraction"] == 0.5
    assert options["kv_cache_config"]["event_buffer_max_size"] > 0
    assert "cache_transceiver_config" in options
    assert "--events-bind" not in containers(routed, "worker")["sidecar"]["args"]


def test_a_prefill_pool_has_its_own_settings_and_inherits_the_rest():
    routed = model(engine="sglang", worker={"gpus": 2, "image": "mine:1"}, prefill={"gpus": 4})
    for part, role, gpus in (("worker", "decode", "2"), ("prefill", "prefill", "4")):
        pod = containers(routed, part)
        assert value(pod["engine"], "--disaggregation-mode") == role
        assert value(pod["sidecar"], "--role") == role
        assert (value(pod["engine"], "--tp-size"), pod["engine"]["image"]) == (gpus, "mine:1")


def test_the_users_settings_merge_over_ours():
    template = {
        "metadata": {"labels": {"team": "a", "kvroute.dev/model": "other"}},
        "spec": {
            "containers": [{"name": "engine", "livenessProbe": None}, {"name": "extra"}],
            "initContainers": [{"name": "sidecar", "resources": {"limits": {"memory": "1Gi"}}}],
        },
    }
    routed = model(
        hfTokenSecretRef=SECRET,
        worker={
            "args": ["--tensor_parallel_size=2"],
            "env": [{"name": "HF_TOKEN", "value": "plain"}],
            "podTemplate": template,
        },
        router={"resources": {"limits": {"cpu": "50m"}}},
    )
    pod = containers(routed, "worker")
    assert "--tensor-parallel-size" not in pod["engine"]["args"]
    assert pod["engine"]["args"][-1] == "--tensor_parallel_size=2"
    assert {"name": "HF_TOKEN", "value": "plain"} in pod["engine"]["env"]
    assert "livenessProbe" not in pod["engine"]
    assert set(pod["sidecar"]["resources"]) == {"requests", "limits"}
    assert "extra" in pod
    labels = manifests(routed)[WORKER]["spec"]["template"]["metadata"]["labels"]
    assert (labels["team"], labels["kvroute.dev/model"]) == ("a", "qwen")
    assert "cpu" not in containers(routed, "router")["router"]["resources"]["requests"]


json_values = st.recursive(
    st.integers(0, 2) | st.sampled_from(["a", "b"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "env", "containers"]), inner)
    ),
    max_leaves=8,
)


@given(json_values, json_values)
def test_merging_takes_any_shape_and_changes_neither_side(base, overlay):
    before = copy.deepcopy((base, overlay))
    merged(base, overlay)
    assert (base, overlay) == before


def test_gated_and_offline_models_reach_the_router_too():
    routed = model(hfTokenSecretRef=SECRET, modelVolume={"claimName": "weights", "path": "qwen/"})
    engine, router = containers(routed, "worker")["engine"], containers(routed, "router")["router"]
    assert engine["args"][0] == value(router, "--tokenizer") == "/models/qwen"
    assert value(engine, "--served-model-name") == value(router, "--model") == "Qwen/Qwen3-8B"
    for container in (engine, router):
        assert env(container)["HF_TOKEN"] == {"secretKeyRef": {"name": "secret", "key": "token"}}
        assert env(container)["HF_HUB_OFFLINE"] == "1"
        assert {"name": "models", "mountPath": "/models", "readOnly": True} in container[
            "volumeMounts"
        ]


def test_only_routers_reach_engines_and_the_admin_port_is_not_public():
    made = manifests(model(settings=replace(SETTINGS, admin_namespaces=("monitoring",))))
    assert [port["targetPort"] for port in made["Service", "qwen"]["spec"]["ports"]] == ["http"]

    def allowed(part, port):
        rules = made["NetworkPolicy", f"qwen-{part}"]["spec"]["ingress"]
        rules = [rule for rule in rules if port in [p["port"] for p in rule.get("ports", ())]]
        selectors = [each for rule in rules for peer in rule["from"] for each in peer.values()]
        return {list(selector["matchLabels"].values())[-1] for selector in selectors}

    assert allowed("worker", 8000) == {"router"}
    assert allowed("nats", 4222) == {"router", "worker"}
    assert allowed("router", 9000) == allowed("worker", 9100) == {"team", "monitoring"}


@pytest.mark.parametrize("autoscaling", [None, {"minReplicas": 0, "maxReplicas": 2}])
def test_routers_outlast_their_workers_streams(autoscaling):
    routed = model(worker={"drainSeconds": 900}, autoscaling=autoscaling)
    router = containers(routed, "router")["router"]
    assert value(router, "--wake-seconds") == ("600" if autoscaling else "0")
    assert value(router, "--min-workers") == "0"
    worker_grace, router_grace = (
        pod_spec(routed, part)["terminationGracePeriodSeconds"] for part in ("worker", "router")
    )
    assert 900 <= int(value(router, "--drain-seconds")) < router_grace
    assert 900 < worker_grace <= router_grace


async def test_the_drain_hook_ends_only_when_the_sidecar_is_done(tmp_path, processes):
    drain, undrain = (
        ["sh", "-c", hook.replace(worker.DRAIN_DIR, str(tmp_path))]
        for hook in (worker.DRAIN_HOOK, worker.UNDRAIN_HOOK)
    )
    hook = processes.spawn("hook", drain).popen
    await until((tmp_path / "drain").exists, "the request to drain")
    assert hook.poll() is None
    (tmp_path / "done").touch()
    assert hook.wait(30) == 0
    subprocess.run(undrain, check=True)
    assert not (tmp_path / "drain").exists()
    assert not (tmp_path / "done").exists()


def test_nats_takes_its_password_from_the_environment(tmp_path, processes, monkeypatch):
    password = nats.password_secret(model(), "12e4ab")["stringData"]["password"]
    monkeypatch.setenv("NATS_PASSWORD", password)
    (tmp_path / "nats.conf").write_text(nats.CONFIG)
    server = processes.nats("--config", tmp_path / "nats.conf", "-m", free_port())

    def answer(attempt):
        login = json.dumps({"user": nats.USER, "pass": attempt, "verbose": False})
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            lines = connection.makefile("rb")
            lines.readline()
            connection.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
            return lines.readline()

    assert answer(password) == b"PONG\r\n"
    assert answer("$NATS_PASSWORD").startswith(b"-ERR")


def test_a_new_operator_keeps_the_workers_until_their_spec_changes():
    live = Cluster().children
    upgraded = replace(SETTINGS, image="kvroute:2")

    def keeps_template(**spec):
        template = manifests(model(settings=upgraded, **spec), live)[WORKER]["spec"]["template"]
        return template == live[WORKER]["spec"]["template"]

    assert keeps_template()
    assert keeps_template(replicas=9, router={"replicas": 5}, rollout={"maxSurge": 0})
    assert not keeps_template(worker={"gpus": 2})
    assert not keeps_template(chatTemplate="x")
    del live[WORKER]["metadata"]["annotations"][worker.SPEC_HASH_ANNOTATION]
    assert not keeps_template()


def test_the_hash_of_an_unchanged_spec_is_the_same_in_every_release():
    """A new value here would restart every GPU pod on upgrade."""
    annotations = manifests(model(worker={"gpus": 2}))[WORKER]["metadata"]["annotations"]
    assert annotations[worker.SPEC_HASH_ANNOTATION] == "df06d9a014ec6d5c"


object_names = st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", fullmatch=True)


@given(object_names, st.integers(1, 80), st.sampled_from(["", "-prefill"]))
def test_any_name_gives_valid_and_distinct_children(stem, repeats, suffix):
    one, other = ((stem * repeats)[:252] + last for last in "12")
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", child_name(one, suffix))
    assert re.fullmatch(r"[a-z0-9][-a-z0-9.]{0,61}[a-z0-9]", label_value(one))
    assert child_name(one, suffix) != child_name(other, suffix)
    assert label_value(one) != label_value(other)
