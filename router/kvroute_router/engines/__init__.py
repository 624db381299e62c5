"""Each engine as the router sees it."""

from kvroute_common.wire import Engine
from kvroute_router.engines.dialect import Dialect
from kvroute_router.engines.sglang import Sglang
from kvroute_router.engines.trtllm import Trtllm
from kvroute_router.engines.vllm import Vllm

__all__ = ["Dialect", "dialect_of"]

_DIALECTS = {dialect.facts.name: dialect for dialect in (Vllm(), Sglang(), Trtllm())}


def dialect_of(engine: Engine) -> Dialect:
    return _DIALECTS[engine]
