"""Reading a request's body, within the budget that both ports share."""

import asyncio
import time
from typing import Self

from aiohttp import web

from kvroute_router.base.body_budget import HeldBody
from kvroute_router.base.errors import ApiError

# Smaller chunks are merged, since a list of them would take far more memory than is counted.
_KEPT_CHUNK_BYTES = 4096


class Upload(HeldBody):
    """Handle the request inside `with upload:`, which raises ApiError if it has to give way."""

    _is_displaced = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.release()
        # As in `asyncio.timeout`, a cancellation from elsewhere too goes on its way.
        if self._is_displaced and not self._task.uncancel() and self.lost:
            raise self.lost from None

    def on_displaced(self) -> None:
        self._is_displaced = self._task.cancel()

    async def read(self, request: web.BaseRequest) -> None:
        content, stated_bytes = request.content, request.content_length or 0
        chunks: list[bytes | bytearray] = []
        try:
            while not content.at_eof():
                data = await content.readany()
                self.arriving_at = now = time.monotonic()
                if self.take(len(data), max(stated_bytes, self.size_bytes + len(data)), now):
                    # They leave the queue first, or this one might push out another there too.
                    await asyncio.sleep(0)
                if len(data) >= _KEPT_CHUNK_BYTES or not chunks:
                    chunks.append(data)
                elif isinstance(chunks[-1], bytearray):
                    chunks[-1] += data
                else:
                    chunks.append(bytearray(data))
        except web.RequestPayloadError:
            raise ApiError(400, "invalid_http", "The body's chunks are malformed.") from None
        self.body, self.arriving_at = b"".join(chunks), None
