"""From a checked call to a generation that runs in the engine, and its clean-up."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from kvroute_common.hashing import TOKEN_BYTES, pack_tokens
from kvroute_mocker.adapters import Adapter
from kvroute_mocker.api.call import COMPLETIONS, EMBEDDINGS, MESSAGES, Call
from kvroute_mocker.core import Handoff
from kvroute_mocker.dialects.base import Dialect, Export
from kvroute_mocker.errors import ApiError
from kvroute_mocker.generation import Generation
from kvroute_mocker.text import Answer, Writer
from kvroute_mocker.transfer import Offer, Source, failed
from kvroute_router.base.prompt import Prompt, PromptError, matched_by
from kvroute_router.engines import dialect_of
from kvroute_router.prompts import PromptEncoder

COMPLETIONS_DEFAULT_TOKENS = 16
# Anthropic's API demands a limit, so an agent sends a huge one that it does not mean to reach.
MESSAGES_MEANT_TOKENS = 4096
# Answers are written whole, on the event loop, before they are scheduled.
MAX_CALL_SEQUENCES = 2048
MAX_CALL_OUTPUT_TOKENS = 2**20
# A longer body is tokenized in a thread.
MAX_INLINE_BYTES = 65_536


class Runner:
    def __init__(self, dialect: Dialect, encoder: PromptEncoder) -> None:
        self.dialect = dialect
        self._config = dialect.config
        self._driver = dialect.driver
        self._encoder = encoder
        self._renderer = dialect_of(dialect.config.engine, dialect.version)
        self._writer = Writer(encoder)

    async def tokenize(self, call: Call) -> list[bytes]:
        """Packed tokens, for each prompt of the call."""
        if (call.http.content_length or 0) > MAX_INLINE_BYTES:
            return await asyncio.to_thread(self._tokenize, call)
        return self._tokenize(call)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        if not all(0 <= id_ < self._encoder.vocab_size for id_ in token_ids):
            raise ApiError(400, "A token id is out of vocabulary")
        return self._encoder.decode(token_ids)

    @asynccontextmanager
    async def run(self, call: Call) -> AsyncIterator[Generation]:
        """Leaving the block frees the generation, unless its blocks wait for a decode worker."""
        adapter = self.dialect.adapter(call)
        handoff = self.dialect.handoff(call)
        prompts = await self.tokenize(call)
        generation = self._write(call, prompts, adapter, handoff)
        rank = self.dialect.rank(call)
        for choice in generation.choices:
            choice.request.rank = self._driver.least_loaded_rank() if rank is None else rank
        keep = False
        try:
            if isinstance(handoff, Export) and handoff.rendezvous:
                await self._meet_decode_worker(handoff, generation)
            else:
                self._start(call, generation, handoff)
            yield generation
            keep = generation.finished and generation.choices[0].request.handoff is Handoff.SEND
        finally:
            if not keep:
                self._driver.end(generation)

    def _start(self, call: Call, generation: Generation, handoff: Export | Source | None) -> None:
        channel = self.dialect.channel
        if isinstance(handoff, Source):
            for choice in generation.choices:
                choice.request.handoff, choice.request.source_is_ready = Handoff.RECEIVE, False
            channel.fetch(handoff, generation)
        elif handoff and self.dialect.holds_blocks(generation):
            self._offer(handoff, generation)
        self._driver.submit(generation, stream=bool(call.options.stream))

    def _offer(self, export: Export, generation: Generation) -> Offer:
        for choice in generation.choices:
            choice.request.handoff = Handoff.SEND
        return self.dialect.channel.offer(export.key, generation)

    async def _meet_decode_worker(self, export: Export, generation: Generation) -> None:
        """SGLang's prefill starts when the decode side has come, and answers when it has the KV."""
        offer = self._offer(export, generation)
        seconds = self._config.handoff_timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                await generation.until(lambda: offer.joined)
        except TimeoutError:
            raise failed(f"no decode request came to room {export.key} in {seconds:g} s") from None
        if not generation.error:
            self._driver.submit(generation, stream=False)
        await generation.until(lambda: offer.fetched)

    def _tokenize(self, call: Call) -> list[bytes]:
        if given := self.dialect.given_token_ids(call):
            prompts = [pack_tokens(given)]
        else:
            path, body = call.path, call.body
            if path == EMBEDDINGS:
                # The router only counts an embedding's tokens, while an engine runs them.
                path, body = COMPLETIONS, {"prompt": body["input"]}
            try:
                encoded = self._encoder.encode(path, body, self._renderer)
            except PromptError as error:
                raise ApiError(400, str(error)) from error
            prompts = [self._in_full(prompt) for prompt in encoded]
        if not prompts or not all(prompts):
            raise ApiError(400, "The prompt cannot be empty.")
        for prompt in prompts:
            if (largest := max(memoryview(prompt).cast("I"))) >= self._encoder.vocab_size:
                raise ApiError(400, f"Token id {largest} is out of vocabulary")
        return prompts

    def _in_full(self, prompt: Prompt) -> bytes:
        """An image becomes tokens of the vocabulary that only the same image will share."""
        if prompt.exact:
            return prompt.tokens
        size = self._encoder.vocab_size
        return pack_tokens([token % size for token in memoryview(matched_by(prompt)).cast("I")])

    def _write(
        self,
        call: Call,
        prompts: list[bytes],
        adapter: Adapter | None,
        handoff: Export | Source | None,
    ) -> Generation:
        n = call.options.n or 1
        if len(prompts) * n > MAX_CALL_SEQUENCES:
            raise ApiError(400, f"A request can have at most {MAX_CALL_SEQUENCES} sequences.")
        generation = Generation(self._config.block_size, adapter, call.options.cache_salt, n)
        output_tokens = 0
        for prompt in prompts:
            for choice in range(n):
                answer = self._answer(call, prompt, choice)
                if isinstance(handoff, Export) and handoff.first_token_only:
                    answer = answer.cut(1)
                output_tokens += len(answer.pieces)
                if output_tokens > MAX_CALL_OUTPUT_TOKENS:
                    raise ApiError(400, f"A request can ask for {MAX_CALL_OUTPUT_TOKENS} tokens.")
                generation.add(prompt, answer)
        return generation

    def _answer(self, call: Call, prompt: bytes, choice: int) -> Answer:
        options = call.options
        asked = 1 if call.path == EMBEDDINGS else options.token_limit
        limit = self._room_for_output(len(prompt) // TOKEN_BYTES, asked)
        if call.tool:
            return self._writer.write_arguments(prompt, choice, call.tool.schema).cut(limit)
        if asked is None and call.path == COMPLETIONS:
            limit = asked = min(limit, COMPLETIONS_DEFAULT_TOKENS)
        is_open = asked is None or (call.path == MESSAGES and asked > MESSAGES_MEANT_TOKENS)
        may_end = is_open and not options.ignore_eos
        return self._writer.write(prompt, choice, limit, may_end).until(options.stop_strings)

    def _room_for_output(self, prompt_tokens: int, asked: int | None) -> int:
        most = self._config.context_tokens
        if asked and asked > most:
            raise ApiError(
                400,
                f"max_tokens={asked} cannot be greater than max_model_len={most}. Please request "
                f"fewer output tokens. (parameter=max_tokens, value={asked})",
                "max_tokens",
            )
        if prompt_tokens + (asked or 1) > most:
            raise ApiError(
                400,
                f"This model's maximum context length is {most} tokens. However, your prompt "
                f"contains {prompt_tokens} input tokens and you requested {asked or 1} output "
                f"tokens. (parameter=input_tokens, value={prompt_tokens})",
                "input_tokens",
            )
        return asked or most - prompt_tokens
