"""One adapter per engine. Adapters do no I/O: they name pages to fetch and read what comes back."""

from kvroute_common.wire import Engine
from kvroute_sidecar.engines.base import Adapter
from kvroute_sidecar.engines.sglang import Sglang
from kvroute_sidecar.engines.trtllm import Trtllm
from kvroute_sidecar.engines.vllm import Vllm

ADAPTERS: dict[Engine, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang, "trtllm": Trtllm}
