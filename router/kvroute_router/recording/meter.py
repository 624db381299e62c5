"""Follows one request to its end, in front of the meter that counts its usage."""

import time

from kvroute_common.hashing import TOKEN_BYTES
from kvroute_router.base.prompt import Prompt
from kvroute_router.recording.recorder import TraceRecorder
from kvroute_router.recording.rows import Finished
from kvroute_router.routing.request import RouteRequest, UsageMeter


class RecordingMeter:
    """It keeps the prompts, because a request forgets its tokens once it has been sent."""

    def __init__(
        self,
        recorder: TraceRecorder,
        usage: UsageMeter,
        request: RouteRequest,
        pool: str,
        adapter: str | None,
    ) -> None:
        self.has_limits = usage.has_limits
        self._recorder = recorder
        self._usage = usage
        self._pool, self._partition = pool, (adapter, request.cache_salt)
        self._session_id = request.session_id
        self._arrived_at = request.arrived_at
        self._prompts = list(request.prompts or [Prompt(b"", request.prompt_tokens, False)])
        self._output_tokens = request.expected_tokens or 0

    async def admit(self, prompt_tokens: int) -> None:
        await self._usage.admit(prompt_tokens)

    def note(self, prompt: int | None, cached: int | None, output: int | None) -> None:
        self._usage.note(prompt, cached, output)
        self._output_tokens = output or self._output_tokens
        if prompt and len(self._prompts) == 1 and not self._prompts[0].exact:
            tokens = self._prompts[0].tokens
            self._prompts = [Prompt(tokens, max(prompt, len(tokens) // TOKEN_BYTES), True)]

    def close(self, estimated_prompt_tokens: int, now: float) -> None:
        self._usage.close(estimated_prompt_tokens, now)
        prompts, self._prompts = self._prompts, []
        if not estimated_prompt_tokens:
            return
        ended_at = time.time()
        times = ended_at - (now - self._arrived_at), ended_at
        for prompt in prompts:
            output_tokens = self._output_tokens // len(prompts)
            self._recorder.add(
                Finished(
                    self._pool, self._partition, self._session_id, prompt, output_tokens, *times
                )
            )
