"""How to start each engine so that a sidecar beside it can follow its cache: a class each."""

from kvroute_common.wire import Engine, Role
from kvroute_operator.engines.base import (
    CHAT_TEMPLATE_FILE,
    IN_POD,
    MODELS_DIR,
    Addresses,
    Flags,
    Launch,
    Launcher,
    flags,
    model_source,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.engines.mocker import Mocker
from kvroute_operator.engines.sglang import BOOTSTRAP_PORT, Sglang
from kvroute_operator.engines.trtllm import TRTLLM_OPTIONS_FILE, Trtllm
from kvroute_operator.engines.vllm import NIXL_PORT, Vllm
from kvroute_operator.spec import EngineName, Spec

__all__ = [
    "BOOTSTRAP_PORT",
    "CHAT_TEMPLATE_FILE",
    "IN_POD",
    "MODELS_DIR",
    "NIXL_PORT",
    "TRTLLM_OPTIONS_FILE",
    "Addresses",
    "Flags",
    "Launch",
    "Launcher",
    "flags",
    "model_source",
    "served_name",
    "template_files",
    "template_path",
]

LAUNCHERS: dict[EngineName, type[Launcher]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "trtllm": Trtllm,
    "mocker": Mocker,
}
IMAGES = {name: each.image for name, each in LAUNCHERS.items() if each.image}


def launcher(
    spec: Spec, role: Role = "both", at: Addresses = IN_POD, follows: bool = False
) -> Launcher:
    return LAUNCHERS[spec.engine](spec, role, at, follows)


def dialect(spec: Spec) -> Engine:
    return launcher(spec).facts.name


def tokenizer_source(spec: Spec) -> str:
    return launcher(spec).tokenizer


def ranks(spec: Spec) -> int:
    return launcher(spec).ranks


def gpus(spec: Spec) -> int:
    return launcher(spec).gpus


def engine_launch(spec: Spec, role: Role = "both", at: Addresses = IN_POD) -> Launch:
    return launcher(spec, role, at).launch()


def sidecar_engine_args(spec: Spec, role: Role = "both", at: Addresses = IN_POD) -> list[str]:
    return launcher(spec, role, at).sidecar_args()
