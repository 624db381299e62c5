"""What the sidecar needs to know of any engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from kvroute_common.wire import MALFORMED, Load
from kvroute_sidecar.events import MalformedError

T = TypeVar("T")

# Bodies by path. A path that the engine does not serve is absent.
Pages = Mapping[str, bytes]

MODELS_PATH = "/v1/models"
# These keep a heartbeat well under the bus's limit, and within what routers decode.
MAX_NAMES = 1024
MAX_NAME_LENGTH = 512
MAX_COUNT = 2**53
MAX_BLOCK_SIZE = 2**20


class Description(msgspec.Struct, frozen=True):
    """What rarely changes. Zero and empty mean unknown."""

    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    adapter_paths: tuple[str, ...] = ()
    model_source: str = ""
    max_model_len: int = 0
    block_size: int = 0
    dp_size: int = 0
    problem: str = ""


class RankReading(msgspec.Struct, frozen=True):
    """`load` has no figures in blocks: the sidecar derives those, in its own block size."""

    load: Load = Load()
    capacity_tokens: int = 0
    # Totals since the engine started. They tell whether it must have stored blocks.
    computed_prompt_tokens: int | None = None
    finished_requests: int | None = None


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
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_Model]


class Adapter(ABC):
    """`describe` and `read` raise MalformedError. An instance serves one engine."""

    # The first of these that the engine serves tells its health.
    health_paths: tuple[str, ...] = ("/health",)
    description_paths: tuple[str, ...] = (MODELS_PATH,)
    reading_paths: tuple[str, ...] = ("/metrics",)
    # Where adapters are loaded and unloaded while the engine runs.
    adapter_routes: tuple[str, str] | None = None
    # What to tell a user whose engine sends no events, or no figures.
    events_hint: str
    load_hint: str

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
        )

    @abstractmethod
    def read(self, pages: Pages) -> Reading: ...


def read_json(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except MALFORMED as error:
        raise MalformedError(str(error)) from error


def count(value: float | None) -> int | None:
    """A figure that cannot be a count, such as NaN, is unknown."""
    return int(value) if value is not None and 0 <= value <= MAX_COUNT else None


def share(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else min(1.0, max(0.0, value))


def block_size(value: float | None) -> int:
    return int(value) if value is not None and 0 < value <= MAX_BLOCK_SIZE else 0
