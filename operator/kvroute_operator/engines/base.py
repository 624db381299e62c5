"""What every engine's class provides, and what they have in common."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import ClassVar, NamedTuple

from kvroute_common.engines import EngineFacts
from kvroute_common.wire import Role
from kvroute_operator.merge import (
    NO_ALIASES,
    Aliases,
    container_resources,
    flag_count,
    flag_value,
    merged_args,
)
from kvroute_operator.quantities import MIB, amount
from kvroute_operator.schema.fields import Rule
from kvroute_operator.spec import Resources, Spec

MODELS_DIR = "/models"
CHAT_TEMPLATE_FILE = "chat-template.jinja"

# The engines' own defaults are one adapter in a batch (vLLM), and the rank of those given at start.
ADAPTERS_PER_BATCH = 4
MAX_ADAPTER_RANK = 64

Flags = list[tuple[str, ...]]


class Addresses(NamedTuple):
    """Events carry prompts in clear, so they leave loopback only for ranks on other nodes.

    Rank r adds r to a port.
    """

    host: str = "0.0.0.0"
    port: int = 8000
    # An engine connects to a concrete address instead of binding it, so the sidecar binds this.
    events: str = "tcp://127.0.0.1:5700"
    replay: str = "tcp://127.0.0.1:5800"
    files_dir: str = "/etc/kvroute/files"
    # Of a worker that spans nodes: each one's name, and the port at which they meet on the first.
    hosts: tuple[str, ...] = ()
    meeting_port: int = 29501


IN_POD = Addresses()


@dataclass(frozen=True)
class Launch:
    """`$(POD_IP)`, `$(NODE_RANK)` and `$(ENGINE_API_KEY)` are left for the kubelet to fill in."""

    command: list[str]
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # By name, for `Addresses.files_dir`.
    files: dict[str, str] = field(default_factory=dict)
    # By name: those that other workers connect to.
    ports: dict[str, int] = field(default_factory=dict)


class Sizes(NamedTuple):
    """A worker's parallelism, as far as the user's own engine options set it."""

    tensor: int | None = None
    data: int | None = None
    # The product of the kinds that the operator never sets, such as pipeline parallelism.
    others: int = 1


def served_name(spec: Spec) -> str:
    return spec.served_model_name or spec.model


def model_source(spec: Spec) -> str:
    if spec.model_volume:
        return str(PurePosixPath(MODELS_DIR, spec.model_volume.path.lstrip("/")))
    return spec.model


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


def _with_host(address: str, host: str) -> str:
    return f"tcp://{host}:{address.rpartition(':')[2]}"


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class Launcher(ABC):
    """One engine, as the operator sees it, set up for one pool's workers."""

    spec: Spec
    role: Role = "both"
    at: Addresses = IN_POD
    # Whether this is any node but the first of a worker that spans several.
    follows: bool = False

    # The default. None: the engine is part of kvroute's own image.
    image: ClassVar[str | None]
    # The defaults of earlier releases of the operator.
    earlier_images: ClassVar[tuple[str, ...]] = ()
    # What the API server refuses on this engine's account.
    rules: ClassVar[tuple[Rule, ...]] = ()
    aliases: ClassVar[Aliases] = NO_ALIASES

    @property
    @abstractmethod
    def facts(self) -> EngineFacts:
        """Of the engine whose wire the workers speak."""

    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    def tokenizer(self) -> str:
        return self.spec.tokenizer or self._given("--tokenizer") or model_source(self.spec)

    @property
    def revision(self) -> str | None:
        """The model's, on the hub."""
        return self._given("--revision") or self.spec.revision

    @property
    def tokenizer_revision(self) -> str | None:
        return self.revision if self.tokenizer == self.spec.model else None

    @property
    def is_simulated(self) -> bool:
        return self.image is None

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    def ranks(self) -> int:
        """Data-parallel ranks, each with a cache of its own."""
        return self.sizes.data or self.spec.worker.data_parallel or 1

    @property
    def nodes(self) -> int:
        return self.spec.worker.nodes or 1

    def _node_of(self, rank: int) -> int:
        """The one that publishes the rank's events."""
        return rank * self.nodes // self.ranks

    @property
    def _has_remote_ranks(self) -> bool:
        return self._node_of(self.ranks - 1) > 0

    @property
    def _leader(self) -> str:
        """The leader binds this, which a socket cannot do by name."""
        return self.at.hosts[0] if self.follows else "$(POD_IP)"

    def _joining(self, meeting: dict[str, object]) -> Flags:
        ours = {"--nnodes": self.nodes, "--node-rank": "$(NODE_RANK)", **meeting}
        return flags(ours) if self.nodes > 1 else []

    @property
    def _gpus_per_tensor_rank(self) -> int:
        return self.ranks * self.sizes.others

    @property
    def _gpu_limit(self) -> int | None:
        worker = self.spec.worker
        given, overlay = (
            worker.resources or Resources(),
            container_resources(worker.pod_template, "engine"),
        )
        stated = (
            (given.requests or {}) | (given.limits or {}) | overlay["requests"] | overlay["limits"]
        )
        return int(amount(stated[worker.gpu_resource])) if worker.gpu_resource in stated else None

    @property
    def gpus(self) -> int:
        """In each pod."""
        for stated in (self.spec.worker.gpus, self._gpu_limit):
            if stated is not None:
                return stated
        needed = (self.sizes.tensor or self._least_tensor_parallel) * self._gpus_per_tensor_rank
        return 0 if self.is_simulated else math.ceil(needed / self.nodes)

    @property
    def _least_tensor_parallel(self) -> int:
        return 1

    @property
    def tensor_parallel(self) -> int:
        fitting = max(1, self.gpus) * self.nodes // self._gpus_per_tensor_rank
        return self.sizes.tensor or max(self._least_tensor_parallel, fitting)

    @property
    def host_cache_bytes(self) -> int:
        """In each pod."""
        return math.ceil(amount(self.spec.worker.host_cache))

    def conflicts(self) -> Iterator[str]:
        """What would waste GPUs, crash the engine or be silently ignored."""
        worker, limit = self.spec.worker, self._gpu_limit
        if limit is not None and limit != self.gpus:
            yield f"gpus is {self.gpus}, but resources has {limit} of {worker.gpu_resource}"
        if worker.data_parallel not in (None, self.ranks):
            yield f"dataParallel is {worker.data_parallel}, but args has {self.ranks} ranks"
        used = self.tensor_parallel * self._gpus_per_tensor_rank
        # With no GPUs the engine runs on CPUs, or gets its devices in some other way.
        if self.gpus and used != self.gpus * self.nodes:
            yield f"a worker has {self.gpus * self.nodes} GPUs, but its parallelism needs {used}"
        if self.ranks % self.nodes and self.nodes % self.ranks:
            yield f"{self.ranks} ranks cannot be spread evenly over {self.nodes} nodes"
        if self.nodes > 1 and self._given("--node-rank") is not None:
            yield "--node-rank is set by the operator, for each of the nodes"
        if self._count("--nnodes") not in (None, self.nodes):
            yield f"nodes is {self.nodes}, but args has --nnodes {self._count('--nnodes')}"
        if self.host_cache_bytes and self.host_cache_bytes < MIB:
            yield f"hostCache is {worker.host_cache} bytes: give it a unit, as in 200Gi"

    def _given(self, flag: str) -> str | None:
        return flag_value(self.spec.worker.args, flag, self.aliases)

    def _count(self, flag: str) -> int | None:
        return flag_count(self.spec.worker.args, flag, self.aliases)

    def _with_given(self, ours: Flags) -> list[str]:
        return merged_args(ours, self.spec.worker.args, self.aliases)

    def _beside_host_cache(self, *others: str) -> Iterator[str]:
        for flag in others:
            if self.host_cache_bytes and self._given(flag) is not None:
                yield f"{flag} in args would override hostCache: remove one of them"

    def sidecar_args(self) -> list[str]:
        """The flags of `kvroute sidecar` that match `launch`."""
        events, hosts = self.at.events, None
        if self._has_remote_ranks:
            events = _with_host(events, "0.0.0.0")
            nodes = map(self._node_of, range(self.ranks))
            hosts = ",".join(self.at.hosts[node] if node else "127.0.0.1" for node in nodes)
        ours = flags(
            {
                "--engine": self.facts.name,
                "--engine-url": f"http://127.0.0.1:{self.at.port}",
                "--events-bind": self.facts.publishes_events and events,
                "--replay": self.facts.publishes_events and self.at.replay,
                "--dp-size": self.ranks,
                "--rank-hosts": hosts,
                "--role": self.role,
            }
        )
        return merged_args(ours, None)

    @property
    def loads_adapters(self) -> bool:
        """Whether the sidecar loads them. With several ranks, they can only be given at start."""
        return self.spec.adapters is not None and self.ranks == 1 and self.facts.loads_adapters

    def _adapters(self, flag: str, limits: dict[str, object]) -> Flags:
        enabled = flags({"--enable-lora": True, "--max-lora-rank": MAX_ADAPTER_RANK, **limits})
        if self.loads_adapters:
            return enabled
        pairs = [f"{adapter.name}={adapter.path}" for adapter in self.spec.adapters or ()]
        return [*enabled, (flag, *pairs)] if pairs else []

    def _publisher(self) -> dict[str, object]:
        events, replay = self.at.events, self.at.replay
        if self.follows and self._has_remote_ranks:
            events, replay = _with_host(events, self._leader), _with_host(replay, "$(POD_IP)")
        return {"publisher": "zmq", "endpoint": events, "replay_endpoint": replay}
