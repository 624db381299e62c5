"""The one thread that tokenizes long prompts, and the order in which it takes them."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from queue import PriorityQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Shorter and more urgent work goes first, but a second of waiting makes up for this many bytes,
# or for one level of priority.
AGEING_BYTES_PER_SECOND = 1 << 20


class Backlog:
    """It needs no bound of its own: each job belongs to a body, and those have a budget."""

    def __init__(self) -> None:
        # One thread: each that runs Python takes turns at the GIL with the event loop.
        self._thread = ThreadPoolExecutor(1, "tokenize")
        self._turns: PriorityQueue[tuple[float, int]] = PriorityQueue()
        self._jobs: dict[int, tuple[Callable[[], Any], Future[Any]]] = {}
        self._numbers = count()

    async def run(self, work: Callable[[], T], size_bytes: int, priority: int = 0) -> T:
        number, done = next(self._numbers), Future[T]()
        self._jobs[number] = (work, done)
        turn = time.monotonic() + size_bytes / AGEING_BYTES_PER_SECOND - priority
        self._turns.put((turn, number))
        self._thread.submit(self._run_next)
        try:
            return await asyncio.wrap_future(done)
        finally:
            # A client that leaves takes its body with it.
            self._jobs.pop(number, None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        for _, done in list(self._jobs.values()):
            done.cancel()

    def _run_next(self) -> None:
        job = self._jobs.pop(self._turns.get()[1], None)
        if job is not None and job[1].set_running_or_notify_cancel():
            work, done = job
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)
