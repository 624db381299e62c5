"""Compares our tokens with an engine's for fixed samples, to tell which part is wrong."""

import asyncio
from typing import NamedTuple

import msgspec

from kvroute_router.base.prompt import Diagnosis, PromptError
from kvroute_router.prompts import request
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.encoder import PromptEncoder, readings
from kvroute_router.prompts.remote import EngineTokenizer
from kvroute_router.prompts.renderer import Renderer

_TEXT = "The cache's 1,024 blocks:\n\n1.   42 naïve tokens, 世界 🙂\n\tif (x != y) {  return; }"
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
SAMPLE_CHAT = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hello! How can I help?"},
    {"role": "user", "content": "Is it raining?"},
]
# The plain text comes first: a wrong tokenizer spoils the chats too.
_SAMPLES: tuple[tuple[str, Json], ...] = (
    (request.COMPLETIONS, {"prompt": _TEXT}),
    (request.CHAT, {"messages": SAMPLE_CHAT}),
    (request.CHAT, {"messages": [{"role": "system", "content": "Be brief."}, *SAMPLE_CHAT]}),
    (request.CHAT, {"messages": SAMPLE_CHAT, "tools": [_TOOL]}),
)


class Sample(NamedTuple):
    path: str
    body: Json
    engine_tokens: bytes


class Comparison(NamedTuple):
    diagnosis: Diagnosis
    # The reading of the model's files to use from now on.
    encoder: PromptEncoder
    # Why the diagnosis is unknown, or where the first sample that differs does so.
    detail: str = ""
    # How many samples agreed before that one.
    agreeing: int = 0


def _excerpt(encoder: PromptEncoder, tokens: list[int], start: int) -> str:
    return repr(encoder.decode([t for t in tokens[start : start + 12] if t < encoder.vocab_size]))


def _judge(encoder: PromptEncoder, samples: list[Sample], renderer: Renderer) -> Comparison:
    for number, (path, body, engine_tokens) in enumerate(samples):
        try:
            tokens = encoder.encode(path, body, renderer)[0].tokens
        except PromptError as error:
            if error.reason == "unsupported":
                continue
            return Comparison("template", encoder, str(error), number)
        if tokens != engine_tokens and path == request.COMPLETIONS:
            return Comparison("tokenizer", encoder, "the ids of a plain text differ")
        if tokens != engine_tokens:
            ours, theirs = (memoryview(t).cast("I").tolist() for t in (tokens, engine_tokens))
            pairs = enumerate(zip(ours, theirs, strict=False))
            start = next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
            detail = (
                f"from token {start} of a sample chat we have {_excerpt(encoder, ours, start)} "
                f"and the engine has {_excerpt(encoder, theirs, start)}"
            )
            return Comparison("template", encoder, detail, number)
    if len(samples) == 1 and encoder.files.templates:
        return Comparison("unknown", encoder, "plain text agrees, but the engine gave no chat")
    return Comparison("agree", encoder, agreeing=len(samples))


def _judge_readings(
    encoder: PromptEncoder, samples: list[Sample], renderer: Renderer
) -> Comparison:
    verdict = _judge(encoder, samples, renderer)
    if verdict.diagnosis in ("tokenizer", "template"):
        for reading in readings(encoder.files):
            other = _judge(reading, samples, renderer)
            # A fault in how we show tools must not hide the right reading of plain text.
            if other.agreeing > verdict.agreeing:
                verdict = other
    return verdict


async def compare(
    encoder: PromptEncoder, engines: EngineTokenizer, renderer: Renderer
) -> Comparison:
    """If we differ, tries the other ways in which the engine may have read the same files."""
    samples = []
    for path, body in _SAMPLES:
        try:
            prompts = await engines.prompts(path, body, msgspec.json.encode(body), renderer, None)
            samples.append(Sample(path, body, prompts[0].tokens))
        except PromptError as error:
            # An engine may refuse a system message or tools, and still be compared on the rest.
            if not samples:
                return Comparison("unknown", encoder, str(error))
    return await asyncio.to_thread(_judge_readings, encoder, samples, renderer)
