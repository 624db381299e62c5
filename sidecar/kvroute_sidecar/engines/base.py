"""What the sidecar needs to know of any engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TypeVar

import msgspec

from kvroute_common.engines import EngineFacts
from kvroute_common.wire import MALFORMED, MAX_VERSION_LENGTH, TEXT_HASHES, Load
from kvroute_sidecar.engines.batches import decode_batch
from kvroute_sidecar.events import MAX_BLOCK_SIZE, Batch, Counts, MalformedError

T = TypeVar("T")

# Bodies by path. A path that the engine does not serve is absent.
Pages = Mapping[str, bytes]

MODELS_PATH = "/v1/models"
VERSION_PATH = "/version"
# These keep a heartbeat well under the bus's limit, and within what routers decode.
MAX_NAMES = 1024
MAX_NAME_LENGTH = 512
MAX_COUNT = 2**53


class Description(msgspec.Struct, frozen=True):
    """What rarely changes. Zero and empty mean unknown."""

    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    adapter_paths: tuple[str, ...] = ()
    model_source: str = ""
    max_model_len: int = 0
    block_size: int = 0
    dp_size: int = 0
    version: str = ""
    # Who the engine says it is, as `EngineFacts.owner`.
    owner: str = ""
    # False for a worker that is meant to keep no prefixes, and so has no events to send.
    has_cache: bool = True
    problem: str = ""


class RankReading(msgspec.Struct, frozen=True):
    """`load` has no figures in blocks: the sidecar derives those, in its own block size."""

    load: Load = Load()
    capacity_tokens: int = 0
    # Totals since the engine started. They tell whether it must have stored blocks.
    computed_prompt_tokens: int | None = None
    finished_requests: int | None = None
    host_capacity_tokens: int = 0
    # Keeps changing for as long as the rank's scheduler runs, even with nothing to do.
    pulse: float | None = None


class Reading(msgspec.Struct, frozen=True):
    """The engine's figures at one moment, by the engine's own rank numbers."""

    ranks: dict[int, RankReading] = {}
    block_size: int = 0
    # Changes when the engine restarts.
    started_at: float | None = None
    asleep: bool = False
    problem: str = ""


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _Version(msgspec.Struct):
    version: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


class Dialect(ABC):
    """`describe` and `read` raise MalformedError. An instance serves one engine."""

    facts: EngineFacts
    # The first of these that the engine serves tells its health.
    health_paths: tuple[str, ...] = ("/health",)
    description_paths: tuple[str, ...] = (MODELS_PATH, VERSION_PATH)
    reading_paths: tuple[str, ...] = ("/metrics",)
    # Where adapters are loaded and unloaded while the engine runs.
    adapter_routes: tuple[str, str] | None = None
    # What to tell a user whose engine sends no events, or no figures.
    events_hint: str
    load_hint: str
    hash_scheme = TEXT_HASHES
    # Whether a reading names every rank that there is.
    lists_all_ranks = False
    # Whether a reading holds up the whole engine while it is idle.
    reading_stalls_when_idle = False
    # Where events are polled, if they are not published.
    events_path = ""

    def decode(self, payload: bytes, counts: Counts) -> Batch:
        """One batch of published events."""
        return decode_batch(payload, counts)

    def split_polled(self, body: bytes) -> Iterator[tuple[int, int, bytes]]:
        """The rank, sequence number and payload of each event in a reply from `events_path`."""
        return iter(())

    def decode_polled(self, payload: bytes, counts: Counts) -> Batch:
        return self.decode(payload, counts)

    def describe(self, pages: Pages) -> Description:
        listed = read_json(pages.get(MODELS_PATH, b""), _ModelList).data[:MAX_NAMES]
        listed = [model for model in listed if 0 < len(model.id) <= MAX_NAME_LENGTH]
        bases = [model for model in listed if not model.parent]
        if not bases:
            raise MalformedError("no model is listed")
        return Description(
            models=tuple(model.id for model in bases),
            adapters=tuple(model.id for model in listed if model.parent),
            adapter_paths=tuple(model.root or "" for model in listed if model.parent),
            model_source=(bases[0].root or bases[0].id)[: 8 * MAX_NAME_LENGTH],
            max_model_len=count(bases[0].max_model_len) or 0,
            owner=bases[0].owned_by or "",
            version=read_version(pages.get(VERSION_PATH, b"")),
        )

    @abstractmethod
    def read(self, pages: Pages) -> Reading: ...


def read_json(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except MALFORMED as error:
        raise MalformedError(str(error)) from error


def read_version(body: bytes) -> str:
    try:
        return read_json(body, _Version).version[:MAX_VERSION_LENGTH]
    except MalformedError:
        return ""


def count(value: float | None) -> int | None:
    """A figure that cannot be a count, such as NaN, is unknown."""
    return int(value) if value is not None and 0 <= value <= MAX_COUNT else None


def share(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else min(1.0, max(0.0, value))


def block_size(value: float | None) -> int:
    return int(value) if value is not None and 0 < value <= MAX_BLOCK_SIZE else 0
