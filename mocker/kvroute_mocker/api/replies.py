"""Writing JSON and server-sent events."""

from collections.abc import AsyncIterator, Callable, Iterable

import msgspec
from aiohttp import web

from kvroute_mocker.errors import ApiError, Json

DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(value), status=status, content_type="application/json")


def constant(path: str, value: object) -> web.RouteDef:
    async def handle(http: web.Request) -> web.Response:
        return json_response(value)

    return web.get(path, handle)


def data(value: Json) -> bytes:
    return b"data: %b\n\n" % _encode(value)


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\n%b" % (event["type"].encode(), data(event)) for event in events)


async def stream_response(
    http: web.Request, writes: AsyncIterator[bytes], error_event: Callable[[ApiError], bytes]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    try:
        await response.prepare(http)
        try:
            async for write in writes:
                await response.write(write)
        except ApiError as error:
            await response.write(error_event(error))
        await response.write_eof()
    except ConnectionError:
        pass  # The caller frees the request, as after any end.
    return response
