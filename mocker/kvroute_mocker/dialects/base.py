"""What a dialect decides, with the behaviour that most engines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from aiohttp import web
from prometheus_client.metrics_core import Metric

from kvroute_common.wire import Tier
from kvroute_mocker.adapters import Adapter, Adapters
from kvroute_mocker.api.call import Call, parse_call, read_body
from kvroute_mocker.config import MockerConfig
from kvroute_mocker.core import KvEvent, Moved, Removed, Stored
from kvroute_mocker.driver import Driver, Observer
from kvroute_mocker.errors import ApiError, Json
from kvroute_mocker.generation import Choice, Generation
from kvroute_mocker.metrics import Exporter
from kvroute_mocker.publisher import Publisher
from kvroute_mocker.transfer import SideChannel, Source

TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class LateError(ApiError):
    """An error that the engine finds after it has answered a streaming request with 200."""


class Export(NamedTuple):
    """A request whose KV a decode worker will fetch under `key`."""

    key: str
    first_token_only: bool
    # The two requests meet: this one waits for the other, and answers after the transfer.
    rendezvous: bool = False


@dataclass(frozen=True)
class NullFields:
    """The fields that an engine adds to OpenAI's, by where in a response they stand."""

    whole: Json = field(default_factory=dict)
    choice: Json = field(default_factory=dict)
    message: Json = field(default_factory=dict)
    opening_chunk: Json = field(default_factory=dict)
    chunk_choice: Json = field(default_factory=dict)
    running_usage: Json = field(default_factory=dict)


def nulls(names: str) -> Json:
    return dict.fromkeys(names.split())


def local_host(call: Call) -> str:
    """The address at which the router reached us, which a decode worker can reach too."""
    return str(call.http.get_extra_info("sockname", ("127.0.0.1",))[0])


class Dialect(Observer, ABC):
    version: ClassVar[str]
    null_fields: ClassVar[Mapping[str, NullFields]]
    signature: ClassVar[Json] = {}
    stop_string_field = "stop_reason"
    health_paths: tuple[str, ...] = ("/health", "/health_generate")
    tokenize_paths: tuple[str, ...] = ()
    # Where `/detokenize` puts its text.
    detokenized_field = "prompt"
    render_paths: tuple[str, ...] = ()
    # Each with the shape of its answer, as `api/scores.py` names them.
    score_paths: ClassVar[Mapping[str, str]] = {}
    media: ClassVar[Mapping[Tier, str]] = {Tier.DEVICE: "GPU", Tier.HOST: "CPU"}
    signed_hashes = True
    drains_on_sigterm = False

    def __init__(self, config: MockerConfig, publisher: Publisher | None) -> None:
        self.config = config
        self.driver = driver = Driver(config.engine_config(), self)
        self.publisher = publisher
        self.channel = SideChannel(
            driver, config.handoff_timeout_seconds, rendezvous=bool(config.habits.rendezvous_port)
        )
        self.adapters = Adapters(config.model, config.adapters, self.adapter_cache_key)
        self.exporter = Exporter(driver, self.series)

    def on_events(self, rank: int, events: Sequence[KvEvent]) -> None:
        if self.publisher:
            self.publisher.publish(rank, self.zmq_events(events))

    @abstractmethod
    def routes(self) -> list[web.RouteDef]:
        """All but the inference and health routes."""

    @abstractmethod
    def series(self) -> Iterable[Metric]: ...

    @abstractmethod
    def adapter(self, call: Call) -> Adapter | None:
        """Raises for a model or adapter that the engine refuses."""

    @abstractmethod
    def handoff(self, call: Call) -> Export | Source | None:
        """The call's side of a hand-off. Raises for one that the engine refuses."""

    @abstractmethod
    def given_token_ids(self, call: Call) -> list[int] | None:
        """Token ids that take the place of the rendered messages."""

    def check(self, call: Call) -> None:
        """Raises for a body that this engine's schema refuses."""

    def rank(self, call: Call) -> int | None:
        """The DP rank to which the call is pinned."""
        return None

    def needs_key(self, path: str) -> bool:
        return path.startswith("/v1")

    def error_body(self, error: ApiError) -> Json:
        return {"object": "error", **error.fields()}

    def returns_token_ids(self, call: Call) -> bool:
        return False

    def holds_blocks(self, generation: Generation) -> bool:
        """Whether an exported generation leaves anything to fetch."""
        return True

    def cached_tokens(self, generation: Generation) -> int:
        return generation.cached_tokens

    def prompt_details(self, call: Call, generation: Generation) -> Json:
        return {"cached_tokens": self.cached_tokens(generation)}

    def finish_body(self, call: Call, generation: Generation, body: Json) -> None:
        """Adds the engine's own values to a response that is not streamed."""

    async def read_call(self, http: web.Request, path: str) -> Call:
        call = parse_call(http, path, await read_body(http))
        self.check(call)
        return call

    def adapter_cache_key(self, name: str, path: str, number: int) -> str:
        """What tells one adapter's blocks from another's. By default no two loads share any."""
        return str(number)

    def known_adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self.adapters.loaded:
            raise ApiError(400, f"Got LoRA adapter that has never been loaded: {name}")
        return self.adapters.loaded.get(name or "")

    def model_cards(self, owner: str) -> list[Json]:
        config = self.config
        base = {
            "id": config.model,
            "object": "model",
            "created": int(self.exporter.started_at),
            "owned_by": owner,
            # A router with no tokenizer of its own loads this.
            "root": config.tokenizer,
            "parent": None,
            "max_model_len": config.context_tokens,
        }
        adapter = {"parent": config.model, "max_model_len": None}
        loaded = self.adapters.loaded.values()
        return [base, *(base | adapter | {"id": each.name, "root": each.path} for each in loaded)]

    def zmq_events(self, events: Sequence[KvEvent]) -> list[Json]:
        encoded: list[Json] = []
        for event in events:
            if isinstance(event, Stored):
                encoded += self.stored_events(event)
            elif isinstance(event, Moved):
                encoded += self.bare_stored_events(event.hashes, event.tier)
                encoded += self.removed_events(Removed(event.rank, event.hashes, event.source))
            elif isinstance(event, Removed):
                encoded += self.removed_events(event)
            else:
                encoded.append({"type": "AllBlocksCleared"})
        return encoded

    def stored_events(self, event: Stored) -> list[Json]:
        return [self.stored_event(event)]

    def bare_stored_events(self, hashes: Sequence[int], tier: Tier) -> list[Json]:
        """An event a block, which only those who have seen its hash before can place."""
        return [
            {
                "type": "BlockStored",
                "block_hashes": [block_hash],
                "parent_block_hash": None,
                "token_ids": [],
                "block_size": 0,
                "lora_id": None,
                "medium": self.media[tier],
            }
            for block_hash in self._wire_hashes(hashes)
        ]

    def stored_event(self, event: Stored) -> Json:
        parent = event.parent
        return {
            "type": "BlockStored",
            "block_hashes": self._wire_hashes(event.hashes),
            "parent_block_hash": None if parent is None else self._wire_hashes([parent])[0],
            "token_ids": self.stored_token_ids(event),
            "block_size": self.config.block_size,
            "lora_id": None,
            "medium": self.media[event.tier],
        }

    def removed_events(self, event: Removed) -> list[Json]:
        hashes = self._wire_hashes(event.hashes)
        return [{"type": "BlockRemoved", "block_hashes": hashes, "medium": self.media[event.tier]}]

    def stored_token_ids(self, event: Stored) -> list[int]:
        choice: Choice = event.request.context
        size = self.config.block_size
        return choice.token_ids(event.first * size, (event.first + len(event.hashes)) * size)

    def _wire_hashes(self, hashes: Sequence[int]) -> Sequence[int]:
        if not self.signed_hashes:
            return hashes
        return [block_hash - (block_hash >> 63 << 64) for block_hash in hashes]
