"""One dialect per engine. Dialects do no I/O: they name pages to fetch and read what comes back."""

from kvroute_common.wire import Engine
from kvroute_sidecar.engines.base import Dialect
from kvroute_sidecar.engines.sglang import Sglang
from kvroute_sidecar.engines.trtllm import Trtllm
from kvroute_sidecar.engines.vllm import Vllm

DIALECTS: dict[Engine, type[Dialect]] = {each.facts.name: each for each in (Vllm, Sglang, Trtllm)}

# Their names in 0.1.
ADAPTERS, Adapter = DIALECTS, Dialect
