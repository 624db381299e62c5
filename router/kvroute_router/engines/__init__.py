"""Each engine as the router sees it."""

from dataclasses import dataclass
from functools import lru_cache

from kvroute_common.wire import MEDIA_HASHES, Engine, Heartbeat
from kvroute_router.engines.dialect import Dialect
from kvroute_router.engines.sglang import Sglang
from kvroute_router.engines.trtllm import Trtllm
from kvroute_router.engines.vllm import Vllm
from kvroute_router.workers.worker import Worker

__all__ = ["Dialect", "KeepsSalt", "dialect_for", "dialect_of"]

_CLASSES = {dialect.facts.name: dialect for dialect in (Vllm, Sglang, Trtllm)}


@lru_cache(maxsize=64)
def dialect_of(engine: Engine, version: str = "", names_media: bool = False) -> Dialect:
    """With no version, prompts are rendered as the newest release does it."""
    return _CLASSES[engine](version, names_media)


def dialect_for(worker: Heartbeat) -> Dialect:
    return dialect_of(worker.engine, worker.engine_version, worker.hash_scheme >= MEDIA_HASHES)


@dataclass(frozen=True, slots=True)
class KeepsSalt:
    """Whether a worker keeps the cache of a salted request on this route apart."""

    path: str
    model_type: str

    def __call__(self, worker: Worker) -> bool:
        return dialect_for(worker.info).salt_refusal(self.path, self.model_type) is None
