"""One HTTP request's work: a sequence for each prompt and choice, and a way to wait on them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from operator import itemgetter
from zlib import crc32

from kvroute_common.hashing import TOKEN_BYTES, chain, pack_tokens, root_seed, unpack_hashes
from kvroute_mocker.adapters import Adapter
from kvroute_mocker.core import Request
from kvroute_mocker.errors import ApiError
from kvroute_mocker.text import Answer

# Were an engine's hashes the router's, a sidecar that failed to rehash would pass for correct.
_ENGINE_SEED = 0x6D6F636B6572


class Choice:
    """One sequence. It is its scheduler request's `context`."""

    def __init__(self, generation: "Generation", prompt: bytes, answer: Answer) -> None:
        self.generation = generation
        self.index = len(generation.choices)
        self.answer = answer
        self.tokens = prompt + pack_tokens(answer.token_ids)
        adapter = generation.adapter
        seed = root_seed(adapter.cache_key if adapter else None, generation.salt) ^ _ENGINE_SEED
        hashes = unpack_hashes(chain(self.tokens, generation.block_size, seed))
        self.request = Request(len(prompt) // TOKEN_BYTES, len(answer.pieces), hashes, context=self)
        self.received = False

    def token_ids(self, start: int, end: int) -> list[int]:
        return memoryview(self.tokens).cast("I")[start:end].tolist()

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.token_ids(0, self.request.prompt_tokens)

    @property
    def text(self) -> str:
        return "".join(self.answer.pieces)


@dataclass(eq=False)
class Generation:
    block_size: int
    adapter: Adapter | None = None
    salt: str | None = None
    choices_per_prompt: int = 1
    choices: list[Choice] = field(default_factory=list)
    submitted_at: float = 0.0
    # Why it cannot go on, or why its held blocks are gone.
    error: ApiError | None = None
    # What usage reports when the KV came from another worker.
    remote_cached_tokens: int | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, prompt: bytes, answer: Answer) -> None:
        self.choices.append(Choice(self, prompt, answer))

    @property
    def adapter_name(self) -> str | None:
        return self.adapter.name if self.adapter else None

    @property
    def prompts(self) -> list[Request]:
        return [choice.request for choice in self.choices[:: self.choices_per_prompt]]

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_tokens for request in self.prompts)

    @property
    def cached_tokens(self) -> int:
        if self.remote_cached_tokens is not None:
            return self.remote_cached_tokens
        return sum(request.cached_tokens for request in self.prompts)

    def newly_cached_tokens(self, cached_tokens: int) -> int:
        """The prompt's tokens in whole blocks, less those that were there before."""
        blocks = sum(request.prompt_tokens // self.block_size for request in self.prompts)
        return max(0, blocks * self.block_size - cached_tokens)

    @property
    def output_tokens(self) -> int:
        return sum(choice.request.output_tokens for choice in self.choices)

    @property
    def finished(self) -> bool:
        return all(choice.request.finished for choice in self.choices)

    @property
    def prompt_checksum(self) -> int:
        checksum = root_seed(self.adapter_name, self.salt) & 0xFFFFFFFF
        for choice in self.choices[:: self.choices_per_prompt]:
            checksum = crc32(choice.tokens[: choice.request.prompt_tokens * TOKEN_BYTES], checksum)
        return checksum

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises the generation's error if that comes first."""
        while not condition():
            await self._change()

    async def new_tokens(self) -> AsyncIterator[list[tuple[Choice, int]]]:
        """Each token once, as its choice and position, in batches of all that are ready."""
        sent = [0] * len(self.choices)
        left = self.output_tokens
        while left:
            ready = []
            for choice in self.choices:
                generated = choice.request.generated
                ready += [(choice, position) for position in range(sent[choice.index], generated)]
                sent[choice.index] = generated
            if ready:
                left -= len(ready)
                yield sorted(ready, key=itemgetter(1))
            else:
                await self._change()

    async def _change(self) -> None:
        if self.error:
            raise self.error
        await self._changed.wait()
