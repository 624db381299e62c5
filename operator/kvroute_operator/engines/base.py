"""What every engine's class provides, and what they have in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import ClassVar, NamedTuple

from kvroute_common.engines import EngineFacts
from kvroute_common.wire import Role
from kvroute_operator.merge import merged_args
from kvroute_operator.schema.fields import Rule
from kvroute_operator.spec import Spec

MODELS_DIR = "/models"
CHAT_TEMPLATE_FILE = "chat-template.jinja"

# The engines' own defaults are one adapter in a batch (vLLM), and the rank of those given at start.
ADAPTERS_PER_BATCH = 4
MAX_ADAPTER_RANK = 64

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
    # By name: those that other workers connect to.
    ports: dict[str, int] = field(default_factory=dict)


def served_name(spec: Spec) -> str:
    return spec.served_model_name or spec.model


def model_source(spec: Spec) -> str:
    if spec.model_volume:
        return str(PurePosixPath(MODELS_DIR, spec.model_volume.path.lstrip("/")))
    return spec.model


def ranks(spec: Spec) -> int:
    return spec.worker.data_parallel or 1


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


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class Launcher(ABC):
    """One engine, as the operator sees it, set up for one pool's workers."""

    spec: Spec
    role: Role = "both"
    at: Addresses = IN_POD

    # The default. None: the engine is part of kvroute's own image.
    image: ClassVar[str | None]
    # What the API server refuses on this engine's account.
    rules: ClassVar[tuple[Rule, ...]] = ()

    @property
    @abstractmethod
    def facts(self) -> EngineFacts:
        """Of the engine whose wire the workers speak."""

    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    def tokenizer(self) -> str:
        return self.spec.tokenizer or model_source(self.spec)

    @property
    def gpus(self) -> int:
        given = self.spec.worker.gpus
        return self._default_gpus() if given is None else given

    def _default_gpus(self) -> int:
        return ranks(self.spec)

    @property
    def tensor_parallel(self) -> int:
        return max(1, self.gpus // ranks(self.spec))

    def sidecar_args(self) -> list[str]:
        """The flags of `kvroute sidecar` that match `launch`."""
        ours = flags(
            {
                "--engine": self.facts.name,
                "--engine-url": f"http://127.0.0.1:{self.at.port}",
                "--events-bind": self.facts.publishes_events and self.at.events,
                "--replay": self.facts.publishes_events and self.at.replay,
                "--dp-size": ranks(self.spec),
                "--role": self.role,
            }
        )
        return merged_args(ours, None)

    @property
    def loads_adapters(self) -> bool:
        """Whether the sidecar loads them. With several ranks, they can only be given at start."""
        return (
            self.spec.adapters is not None and ranks(self.spec) == 1 and self.facts.loads_adapters
        )

    def _adapters(self, flag: str, limits: dict[str, object]) -> Flags:
        enabled = flags({"--enable-lora": True, "--max-lora-rank": MAX_ADAPTER_RANK, **limits})
        if self.loads_adapters:
            return enabled
        pairs = [f"{adapter.name}={adapter.path}" for adapter in self.spec.adapters or ()]
        return [*enabled, (flag, *pairs)] if pairs else []

    def _publisher(self) -> dict[str, object]:
        return {"publisher": "zmq", "endpoint": self.at.events, "replay_endpoint": self.at.replay}
