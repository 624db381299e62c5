"""Learns from the engines what each image becomes in a prompt, once for each image.

The engine renders a chat of that image alone. What differs from our own rendering of that chat is
the image's tokens, with its name in place of the first as in the sidecars' hashes.
"""

import asyncio
from collections import OrderedDict

import msgspec
from xxhash import xxh3_128_digest

from kvroute_router.base.prompt import ChainedPrompt, Gap, Prompt, PromptError
from kvroute_router.prompts import chain
from kvroute_router.prompts.chat import Json
from kvroute_router.prompts.encoder import PromptEncoder
from kvroute_router.prompts.remote import EngineTokenizer
from kvroute_router.prompts.renderer import Renderer
from kvroute_router.prompts.request import CHAT

CACHE_BYTES = 16 * 2**20
ENTRY_OVERHEAD_BYTES = 200
# Those beyond are chained for now, and asked about on the next turn.
MAX_ASKED_PER_REQUEST = 16
# The options change an image's tokens. The salt keeps one tenant from timing another's images.
_OPTIONS = ("model", "mm_processor_kwargs", "media_io_kwargs", "cache_salt")


class InseparableError(Exception):
    """On this model an image changes the tokens around it."""


def _chat_of(part: Json) -> Json:
    content = [part, {"type": "text", "text": "a"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


class MediaTokens:
    def __init__(self, engines: EngineTokenizer) -> None:
        self._engines = engines
        # None where the engines could not tell, so that its conversation keeps to the chain.
        self._known: OrderedDict[bytes, bytes | None] = OrderedDict()
        self._used_bytes = 0

    async def fill(
        self,
        prompt: ChainedPrompt,
        body: Json,
        encoder: PromptEncoder,
        renderer: Renderer,
        authorization: str | None,
    ) -> Prompt:
        """Raises InseparableError."""
        options = {name: body[name] for name in _OPTIONS if body.get(name) is not None}
        scope = msgspec.msgpack.encode(options)
        keys = {gap.stand_ins: xxh3_128_digest(scope + gap.stand_ins) for gap in prompt.gaps}
        new = {gap.stand_ins: gap for gap in prompt.gaps if keys[gap.stand_ins] not in self._known}

        async def learn(gap: Gap) -> None:
            try:
                asked = options | _chat_of(gap.part)
                theirs = await self._engines.rendered(CHAT, asked, renderer, authorization)
                ours = encoder.encode(CHAT, _chat_of({"type": "image_url"}), renderer)[0]
            except PromptError:
                self._keep(keys[gap.stand_ins], None)
            else:
                self._keep(keys[gap.stand_ins], _difference(ours, theirs))

        asking = map(learn, list(new.values())[:MAX_ASKED_PER_REQUEST])
        for error in filter(None, await asyncio.gather(*asking, return_exceptions=True)):
            raise error
        for key in self._known.keys() & keys.values():
            self._known.move_to_end(key)
        return chain.filled(prompt, {gap: self._known.get(key) for gap, key in keys.items()})

    def _keep(self, key: bytes, tokens: bytes | None) -> None:
        if key in self._known:
            return
        self._known[key] = tokens
        self._used_bytes += len(tokens or b"") + ENTRY_OVERHEAD_BYTES
        while self._used_bytes > CACHE_BYTES:
            self._used_bytes -= len(self._known.popitem(last=False)[1] or b"")
            self._used_bytes -= ENTRY_OVERHEAD_BYTES


def _difference(ours: Prompt, theirs: bytes) -> bytes:
    if isinstance(ours, ChainedPrompt) and len(ours.gaps) == 1:
        before, after = ours.tokens, ours.gaps[0].tokens_after
        if theirs.startswith(before) and theirs[len(before) :].endswith(after):
            return theirs[len(before) : len(theirs) - len(after)]
    raise InseparableError
