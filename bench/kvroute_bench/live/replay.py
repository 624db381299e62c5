"""Sends each request when the trace says, or has users play its sessions."""

import asyncio
import secrets
import time
from collections.abc import Callable

from kvroute_bench.live.bodies import BodyWriter, PromptForm
from kvroute_bench.live.endpoint import Endpoint, connect
from kvroute_bench.live.stream import RequestFailed, StreamReader
from kvroute_bench.report import Summary, Tally
from kvroute_bench.traces import Trace
from kvroute_bench.traces.users import CROWD_STEPS, Crowd, Sessions, User
from kvroute_common.errors import UserError

# Past this, sending waits, and the wait shows in `send_lag_max_ms`.
MAX_IN_FLIGHT = 10_000


async def replay(
    trace: Trace,
    url: str,
    *,
    model: str | None = None,
    form: PromptForm = "text",
    api_key: str | None = None,
    ignore_eos: bool = True,
    prompt_seed: int | None = None,
    timeout_s: float = 600,
    crowd: Crowd | None = None,
    seed: int = 0,
    on_done: Callable[[], None] = lambda: None,
) -> Summary:
    """Without `prompt_seed`, every run's text is new. `seed` decides who plays which session.

    `on_done` is called as each request ends, or with a crowd, CROWD_STEPS times.
    """
    if trace.shared_tokens and trace.requests[0].logged:
        raise UserError("a log of real requests is sent as it is, so it takes no --shared-tokens")
    async with connect(url, model, api_key, timeout_s) as endpoint:
        text_seed = secrets.randbits(64) if prompt_seed is None else prompt_seed
        writer = BodyWriter(
            endpoint.model.id, form, trace.chunk_tokens, text_seed, ignore_eos, trace.shared_tokens
        )
        run = _Run(endpoint, writer)
        if crowd:
            summary = await run.by_users(Sessions(trace).users(crowd, seed), crowd, on_done)
        else:
            summary = await run.on_schedule(trace, on_done)
    summary.send_lag_max_ms = round(1000 * run.lag_s, 1)
    return summary


class _Run:
    def __init__(self, endpoint: Endpoint, writer: BodyWriter) -> None:
        self.lag_s = 0.0
        self._endpoint = endpoint
        self._writer = writer
        self._tally = Tally()
        # When each user's turn in progress was first sent, and its latest try.
        self._turns: dict[User, tuple[float, StreamReader]] = {}

    async def on_schedule(self, trace: Trace, on_done: Callable[[], None]) -> Summary:
        slots = asyncio.Semaphore(MAX_IN_FLIGHT)

        async def send(path: str, body: bytes) -> None:
            await self._send(path, body, time.perf_counter(), StreamReader(self._tally.token_gap))
            slots.release()
            on_done()

        started_at = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for request in trace.requests:
                path, body = self._writer.write(request)
                await slots.acquire()
                await self._sleep_until(started_at + request.arrival_s)
                tasks.create_task(send(path, body))
        return self._tally.summary(time.perf_counter() - started_at)

    async def by_users(
        self, users: list[User], crowd: Crowd, on_step: Callable[[], None]
    ) -> Summary:
        started_at = time.perf_counter()
        asyncio.get_running_loop().call_later(crowd.warm_up_s, self._tally.end_warm_up)
        async with asyncio.TaskGroup() as tasks:
            players = [tasks.create_task(self._play(user, started_at)) for user in users]
            for step in range(1, CROWD_STEPS + 1):
                await self._sleep_until(started_at + crowd.seconds * step / CROWD_STEPS)
                on_step()
            now = time.perf_counter()
            waits_s = [(tried.started_at or now) - at for at, tried in self._turns.values()]
            summary = self._tally.crowd_summary(crowd, waits_s)
            for player in players:
                player.cancel()
        return summary

    async def _play(self, user: User, started_at: float) -> None:
        """As an SDK does, it sends a refused turn again. A turn's TTFT runs from its first try."""
        due_at = started_at + user.joins_at_s
        while True:
            await self._sleep_until(due_at)
            path, body = self._writer.write(user.turn())
            sent_at = time.perf_counter()
            while True:
                reader = StreamReader(self._tally.token_gap)
                self._turns[user] = sent_at, reader
                failure = await self._send(path, body, sent_at, reader)
                if failure is None or failure.retry_after_s is None:
                    break
                await asyncio.sleep(failure.retry_after_s)
            del self._turns[user]
            due_at = time.perf_counter() + (user.give_up() if failure else user.advance())

    async def _sleep_until(self, due_at: float) -> None:
        await asyncio.sleep(max(0, due_at - time.perf_counter()))
        self.lag_s = max(self.lag_s, time.perf_counter() - due_at)

    async def _send(
        self, path: str, body: bytes, sent_at: float, reader: StreamReader
    ) -> RequestFailed | None:
        try:
            worker = await self._endpoint.stream(path, body, reader)
            ttft_s = reader.first_token_at() - sent_at
        except RequestFailed as error:
            self._tally.failed(str(error))
            return error
        self._tally.served(ttft_s, reader.prompt_tokens, reader.cached_tokens, worker)
        return None
