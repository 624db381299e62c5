"""Reading request bodies, within a limit for each and a limit for all."""

from aiohttp import HttpVersion11, web

from kvroute_router.base.errors import ApiError
from kvroute_router.proxy.settings import ProxySettings


class BodyBudget:
    def __init__(self, settings: ProxySettings) -> None:
        self.max_body_bytes = settings.max_body_bytes
        self.free_bytes = settings.max_buffered_bytes


class Upload:
    """One body. Its bytes count against the budget from their arrival until `release`."""

    def __init__(self, budget: BodyBudget) -> None:
        self.body = b""
        self._budget = budget
        self._charged_bytes = 0

    async def read(self, request: web.BaseRequest) -> None:
        headers, content = request.headers, request.content
        if headers.get("Content-Encoding", "identity").lower() != "identity":
            raise ApiError(415, "unsupported_encoding", "Send the body uncompressed.")
        if not content.is_eof():
            self._check(request.content_length or 0)
            expects = headers.get("Expect", "").lower() == "100-continue"
            if expects and request.version == HttpVersion11:
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        # One buffer, since a list of tiny chunks would take far more memory than is counted.
        received = bytearray()
        try:
            while not content.at_eof():
                data = await content.readany()
                self._check(len(data))
                self._charged_bytes += len(data)
                self._budget.free_bytes -= len(data)
                received += data
        except web.RequestPayloadError:
            raise ApiError(400, "invalid_http", "The body's chunks are malformed.") from None
        self.body = bytes(received)

    def release(self) -> None:
        self._budget.free_bytes += self._charged_bytes
        self.body, self._charged_bytes = b"", 0

    def _check(self, more_bytes: int) -> None:
        if self._charged_bytes + more_bytes > (limit := self._budget.max_body_bytes):
            raise ApiError(413, "body_too_large", f"The body is larger than {limit} bytes.")
        if more_bytes > self._budget.free_bytes:
            message = "The router holds too many request bodies. Try again shortly."
            raise ApiError(503, "router_busy", message, {"retry-after": "1"})
