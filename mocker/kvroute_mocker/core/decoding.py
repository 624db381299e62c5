"""The requests that gain a token in every pass.

A pass costs the same whatever the batch size: requests share a clock, and each is woken only when
it makes its first token, fills a block or ends.
"""

import heapq
from itertools import count

from kvroute_mocker.core.request import DecodeClock, Request


class DecodeBatch:
    def __init__(self, block_size: int) -> None:
        self.size = 0
        self._block_size = block_size
        self._clock = DecodeClock()
        self._context_offset = 0
        # An entry counts only while its ticket is the request's latest.
        self._wakes: list[tuple[int, int, Request]] = []
        self._tickets = count()

    @property
    def context_tokens(self) -> int:
        return self._context_offset + self.size * self._clock.passes

    def add(self, request: Request) -> None:
        request.generated_offset -= self._clock.passes
        request.clock = self._clock
        self.size += 1
        self._context_offset += request.prompt_tokens + request.generated_offset
        self.schedule_wake(request)

    def discard(self, request: Request) -> None:
        if request.clock is None:
            return
        self.size -= 1
        self._context_offset -= request.prompt_tokens + request.generated_offset
        request.generated_offset += self._clock.passes
        request.clock, request.wake_ticket = None, -1
        if not self.size:
            self._wakes.clear()

    def schedule_wake(self, request: Request) -> None:
        generated = request.generated
        # The newest token has no KV yet.
        computed_tokens = request.prompt_tokens + generated - 1
        until_full = self._block_size - computed_tokens % self._block_size
        # A request whose KV was transferred has yet to make its first token.
        until_output = request.output_tokens - generated if generated else 1
        wake_pass = self._clock.passes + min(until_full, until_output)
        request.wake_ticket = next(self._tickets)
        heapq.heappush(self._wakes, (wake_pass, request.wake_ticket, request))

    def passes_until_wake(self) -> int:
        """For a batch that is not empty."""
        while self._wakes[0][1] != self._wakes[0][2].wake_ticket:
            heapq.heappop(self._wakes)
        return self._wakes[0][0] - self._clock.passes

    def run(self, passes: int) -> list[Request]:
        """Returns the requests that the last of these passes woke."""
        self._clock.passes += passes
        woken = []
        while self._wakes and self._wakes[0][0] <= self._clock.passes:
            _, ticket, request = heapq.heappop(self._wakes)
            if ticket == request.wake_ticket:
                woken.append(request)
        return woken
