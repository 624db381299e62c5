"""How to start each engine so that a sidecar beside it can follow its cache."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple, cast, get_args

from kvroute_common.wire import Engine, Role
from kvroute_operator.merge import merged, merged_args
from kvroute_operator.spec import Spec

IMAGES = {
    "vllm": "vllm/vllm-openai:v0.32.0",
    "sglang": "lmsysorg/sglang:v0.5.23",
    "trtllm": "nvcr.io/nvidia/tensorrt-llm/release:1.3.0",
}
MODELS_DIR = "/models"
CHAT_TEMPLATE_FILE = "chat-template.jinja"
TRTLLM_OPTIONS_FILE = "trtllm.yaml"
BOOTSTRAP_PORT = 8998
NIXL_PORT = 5600

Flags = list[tuple[str, ...]]


class Addresses(NamedTuple):
    """Events carry prompts in clear, so their sockets are on loopback. Rank r adds r to a port."""

    host: str = "0.0.0.0"
    port: int = 8000
    # An engine connects to a concrete address instead of binding it, so the sidecar binds this.
    events: str = "tcp://127.0.0.1:5700"
    replay: str = "tcp://127.0.0.1:5800"
    files_dir: str = "/etc/kvroute/files"


IN_POD = Addresses()


@dataclass(frozen=True)
class Launch:
    """`$(POD_IP)` and `$(ENGINE_API_KEY)` are left for the kubelet to fill in."""

    command: list[str]
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # By name, for `Addresses.files_dir`.
    files: dict[str, str] = field(default_factory=dict)


def dialect(spec: Spec) -> Engine:
    """The wire that the workers speak. A mocker's is chosen by `--engine` in its arguments."""
    if spec.engine != "mocker":
        return spec.engine
    words = [word for argument in spec.worker.args or () for word in argument.split("=", 1)]
    named = [words[i + 1] for i, word in enumerate(words[:-1]) if word == "--engine"]
    return cast(Engine, named[-1]) if named and named[-1] in get_args(Engine) else "vllm"


def served_name(spec: Spec) -> str:
    return spec.served_model_name or spec.model


def model_source(spec: Spec) -> str:
    if spec.model_volume:
        return str(PurePosixPath(MODELS_DIR, spec.model_volume.path.lstrip("/")))
    return spec.model


def tokenizer_source(spec: Spec) -> str:
    simulated = spec.engine == "mocker" and not spec.model_volume
    return spec.tokenizer or ("builtin" if simulated else model_source(spec))


def ranks(spec: Spec) -> int:
    return spec.worker.data_parallel or 1


def gpus(spec: Spec) -> int:
    if spec.worker.gpus is not None:
        return spec.worker.gpus
    return 0 if spec.engine == "mocker" else ranks(spec)


def template_files(spec: Spec) -> dict[str, str]:
    return {CHAT_TEMPLATE_FILE: spec.chat_template} if spec.chat_template else {}


def template_path(spec: Spec, at: Addresses = IN_POD) -> str | None:
    return f"{at.files_dir}/{CHAT_TEMPLATE_FILE}" if spec.chat_template else None


def flags(values: dict[str, object]) -> Flags:
    """True is a bare flag, and False or None is none."""
    return [
        (flag,) if value is True else (flag, str(value))
        for flag, value in values.items()
        if value is not None and value is not False
    ]


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _tensor_parallel(spec: Spec) -> int:
    return max(1, gpus(spec) // ranks(spec))


def _adapters(spec: Spec, flag: str) -> Flags:
    pairs = [f"{adapter.name}={adapter.path}" for adapter in spec.adapters or ()]
    return [("--enable-lora",), (flag, *pairs)] if pairs else []


def _zmq(at: Addresses) -> dict[str, object]:
    return {"publisher": "zmq", "endpoint": at.events, "replay_endpoint": at.replay}


def _vllm(spec: Spec, role: Role, at: Addresses) -> Launch:
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    ours = flags(
        {
            "--host": at.host,
            "--port": at.port,
            "--served-model-name": served_name(spec),
            "--tokenizer": spec.tokenizer,
            "--chat-template": template_path(spec, at),
            "--tensor-parallel-size": _tensor_parallel(spec),
            "--data-parallel-size": ranks(spec) > 1 and ranks(spec),
            "--enable-prefix-caching": True,
            "--enable-prompt-tokens-details": True,
            "--kv-events-config": _json({"enable_kv_cache_events": True, **_zmq(at)}),
            "--kv-transfer-config": role != "both" and _json(connector),
        }
    )
    env = {"VLLM_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {}
    if role != "both":
        env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "$(POD_IP)"
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(NIXL_PORT)
    args = merged_args(_adapters(spec, "--lora-modules") + ours, spec.worker.args)
    return Launch(["vllm", "serve"], [model_source(spec), *args], env, template_files(spec))


def _sglang(spec: Spec, role: Role, at: Addresses) -> Launch:
    ours = flags(
        {
            "--model-path": model_source(spec),
            "--host": at.host,
            "--port": at.port,
            "--served-model-name": served_name(spec),
            "--tokenizer-path": spec.tokenizer,
            "--chat-template": template_path(spec, at),
            "--tp-size": _tensor_parallel(spec),
            "--dp-size": ranks(spec) > 1 and ranks(spec),
            "--api-key": spec.worker.api_key_secret_ref and "$(ENGINE_API_KEY)",
            "--enable-metrics": True,
            "--enable-cache-report": True,
            "--kv-events-config": _json(_zmq(at)),
            "--disaggregation-mode": role != "both" and role,
            "--disaggregation-bootstrap-port": role == "prefill" and BOOTSTRAP_PORT,
        }
    )
    return Launch(
        ["python3", "-m", "sglang.launch_server"],
        merged_args(_adapters(spec, "--lora-paths") + ours, spec.worker.args),
        # Otherwise every health check generates a token and takes a second.
        {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
        template_files(spec),
    )


def _trtllm(spec: Spec, role: Role, at: Addresses) -> Launch:
    options: dict[str, object] = {
        "kv_cache_config": {"enable_block_reuse": True, "event_buffer_max_size": 65_536},
        "enable_iter_perf_stats": True,
    }
    if role != "both":
        options["cache_transceiver_config"] = {"backend": "DEFAULT"}
    if role == "prefill":
        options["disable_overlap_scheduler"] = True
    ours = flags(
        {
            "--host": at.host,
            "--port": at.port,
            "--served_model_name": served_name(spec),
            "--tokenizer": spec.tokenizer,
            "--chat_template": template_path(spec, at),
            "--tp_size": _tensor_parallel(spec),
            "--extra_llm_api_options": f"{at.files_dir}/{TRTLLM_OPTIONS_FILE}",
        }
    )
    files = {TRTLLM_OPTIONS_FILE: _json(merged(options, spec.worker.engine_config or {}))}
    # No command: the image's entrypoint sets up its library paths, then runs the arguments.
    args = ["trtllm-serve", model_source(spec), *merged_args(ours, spec.worker.args)]
    return Launch([], args, files=files | template_files(spec))


def _mocker(spec: Spec, role: Role, at: Addresses) -> Launch:
    publishes = dialect(spec) != "trtllm"
    ours = flags(
        {
            "--model": served_name(spec),
            "--host": at.host,
            "--port": at.port,
            "--tokenizer": tokenizer_source(spec),
            "--chat-template": template_path(spec, at),
            "--dp-size": ranks(spec),
            "--role": role,
            "--events": publishes and at.events,
            "--events-connect": publishes,
            "--replay": publishes and at.replay,
            "--bootstrap-port": role == "prefill" and BOOTSTRAP_PORT,
            "--log-format": "json",
        }
    )
    ours += [("--adapter", adapter.name) for adapter in spec.adapters or ()]
    env = {"KVROUTE_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {}
    args = merged_args(ours, spec.worker.args)
    return Launch(["kvroute", "mocker"], args, env, template_files(spec))


def engine_launch(spec: Spec, role: Role = "both", at: Addresses = IN_POD) -> Launch:
    launchers = {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm, "mocker": _mocker}
    return launchers[spec.engine](spec, role, at)


def sidecar_engine_args(spec: Spec, role: Role = "both", at: Addresses = IN_POD) -> list[str]:
    """The flags of `kvroute sidecar` that match `engine_launch`."""
    publishes = dialect(spec) != "trtllm"
    ours = flags(
        {
            "--engine": dialect(spec),
            "--engine-url": f"http://127.0.0.1:{at.port}",
            "--events-bind": publishes and at.events,
            "--replay": publishes and at.replay,
            "--dp-size": ranks(spec),
            "--role": role,
        }
    )
    return merged_args(ours, None)
