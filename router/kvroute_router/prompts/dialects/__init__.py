"""How each engine turns a chat request into text. None of them changes the request."""

from collections.abc import Callable

from kvroute_common.wire import Engine
from kvroute_router.prompts.dialects import sglang, trtllm, vllm
from kvroute_router.prompts.dialects.chat import Json, Rendered
from kvroute_router.prompts.template import ChatTemplate

RENDERERS: dict[Engine, Callable[[Json, ChatTemplate], Rendered]] = {
    "vllm": vllm.render,
    "sglang": sglang.render,
    "trtllm": trtllm.render,
}
