"""Sorts requests by their shape, with no knowledge of what any engine does with it."""

from typing import Any

from kvroute_router.base.shapes import Shape
from kvroute_router.prompts import request
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.renderer import Renderer

MAX_FEATURES = 128

# These never reach a prompt. Any other field might.
_SETTINGS = frozenset(
    {
        *("model", "stream", "stream_options", "n", "stop", "stop_sequences", "seed", "store"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos"),
        *("temperature", "top_p", "top_k", "user", "metadata", "prompt_cache_key"),
    }
)


def _add_types(features: set[Any], place: str, parts: list[Any]) -> None:
    for part in parts:
        if type(part) is dict:
            features.add((place, part.get("type")))
            if type(inner := part.get("content")) is list and place == "content":
                _add_types(features, "result", inner)


def _features(path: str, body: Json) -> set[Any]:
    features: set[Any] = body.keys() - _SETTINGS
    for number, item in enumerate(request.items(path, body)):
        role, content = item.get("role") or item.get("type"), item.get("content")
        features.add((role, *item))
        if number and role in ("system", "developer"):
            features.add(("late", role))
        if type(content) is list:
            _add_types(features, "content", content)
    if tools := body.get("tools"):
        _add_types(features, "tools", tools)
    if arguments := body.get("chat_template_kwargs"):
        features.update(("argument", name) for name in arguments)
    if choice := body.get("tool_choice"):
        features.add(("tool_choice", choice if isinstance(choice, str) else choice.get("type")))
    return features


def shape_of(path: str, body: Json, renderer: Renderer) -> Shape:
    """It holds hashes, so that its size is bounded and it keeps nothing that a client wrote."""
    try:
        features = _features(path, body)
    except request.WRONG_SHAPE:
        features = {"malformed"}
    if len(features) > MAX_FEATURES:
        features = {"too many features"}
    return frozenset(map(hash, (renderer, path, *features)))
