"""Facts about each engine that more than one program needs.

Behaviour lives in each program's own class for the engine. The mocker takes nothing from here, so
that it can disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from kvroute_common.wire import Engine, Role

DEFAULT_ENGINE: Engine = "vllm"
# Where an engine's own documents put its KV events. Rank r adds r to the port.
EVENTS_PORT = 5557
REPLAY_PORT = 5558


class HandoffStyle(Enum):
    """How a request passes from a prefill worker to a decode worker."""

    # The prefill worker's reply says where its blocks are, and goes to the decode worker.
    IN_SEQUENCE = auto()
    # Both get the request at once, and meet at the prefill worker's `handoff_port`.
    AT_ONCE = auto()


@dataclass(frozen=True)
class EngineFacts:
    name: Engine
    title: str
    # `owned_by` in its list of models.
    owner: str
    handoff: HandoffStyle
    # What switches its KV events on, with ENDPOINTS in place of the sockets' addresses.
    events_setting: str
    # Where a worker with a role listens for its peers; 0 if it has no fixed port.
    handoff_port: int = 0
    # Whether it publishes KV events over ZeroMQ. Otherwise they are polled from its API.
    publishes_events: bool = True
    # The header that names a data-parallel rank, and the body fields that older releases read.
    rank_header: str = ""
    rank_fields: tuple[str, ...] = ()
    # Whether LoRA adapters can be loaded while it runs.
    loads_adapters: bool = True
    # Whether a request may make it look for an adapter that it does not list.
    finds_adapters: bool = False

    @property
    def pins_ranks(self) -> bool:
        return bool(self.rank_header)

    def events_flag(self, port: int = EVENTS_PORT, replay_port: int = EVENTS_PORT + 100) -> str:
        """What to give the engine so that its events can be followed from another host."""
        endpoints = f'"endpoint":"tcp://*:{port}","replay_endpoint":"tcp://*:{replay_port}"'
        return self.events_setting.replace("ENDPOINTS", endpoints)

    def serves_alone(self, role: Role) -> bool:
        """Whether a worker takes a request that comes with no hand-off."""
        return role == "both" or self.handoff is HandoffStyle.IN_SEQUENCE

    def bootstrap_port(self, role: Role) -> int:
        """The port that a decode worker must be told of; 0 if there is none."""
        is_meeting_place = role == "prefill" and self.handoff is HandoffStyle.AT_ONCE
        return self.handoff_port if is_meeting_place else 0


VLLM = EngineFacts(
    "vllm",
    title="vLLM",
    owner="vllm",
    handoff=HandoffStyle.IN_SEQUENCE,
    events_setting=(
        """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq",ENDPOINTS}'"""
    ),
    handoff_port=5600,
    rank_header="x-data-parallel-rank",
    finds_adapters=True,
)
SGLANG = EngineFacts(
    "sglang",
    title="SGLang",
    owner="sglang",
    handoff=HandoffStyle.AT_ONCE,
    events_setting="""--kv-events-config '{"publisher":"zmq",ENDPOINTS}'""",
    handoff_port=8998,
    rank_header="x-data-parallel-rank",
    rank_fields=("routed_dp_rank", "data_parallel_rank"),
)
TRTLLM = EngineFacts(
    "trtllm",
    title="TensorRT-LLM",
    owner="tensorrt_llm",
    handoff=HandoffStyle.IN_SEQUENCE,
    events_setting="kv_cache_config.event_buffer_max_size above 0",
    publishes_events=False,
    loads_adapters=False,
)

ENGINES: Mapping[Engine, EngineFacts] = {facts.name: facts for facts in (VLLM, SGLANG, TRTLLM)}
BY_OWNER: Mapping[str, EngineFacts] = {facts.owner: facts for facts in ENGINES.values()}
