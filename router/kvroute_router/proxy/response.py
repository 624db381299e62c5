"""A reply to a client, written straight to its socket."""

from aiohttp import HttpVersion11, web

from kvroute_router.base.errors import ApiError
from kvroute_router.proxy.downstream import SENT, SENT_AND_CLOSING, ClientConnection
from kvroute_router.proxy.headers import error_lines, status_line
from kvroute_router.requests.apis import api_of


class Response:
    """The reply to one request: either `send_whole`, or `begin` and then `send`."""

    def __init__(self, request: web.BaseRequest, request_id: str, more_lines: bytes = b"") -> None:
        assert isinstance(request.protocol, ClientConnection)
        self.connection = request.protocol
        self.status = 0
        self.ended = False
        self._socket = self.connection.socket
        self._request = request
        self._own_lines = b"x-request-id: %b\r\n%b" % (request_id.encode(), more_lines)
        self._chunked = request.version == HttpVersion11
        self._keep_alive = self._chunked and request.keep_alive
        self._head = b""

    def send_whole(self, status: int, header_lines: bytes, body: bytes) -> None:
        self._set_head(status, header_lines, b"content-length: %d\r\n" % len(body))
        self._chunked = False
        self.send(b"" if self._request.method == "HEAD" else body, last=True)

    def send_error(self, error: ApiError) -> None:
        body = api_of(self._request.rel_url.raw_path).error_body(error)
        self.send_whole(error.status, error_lines(error), body)

    def show_life(self) -> None:
        """Sends what the client of a stream counts as life, and takes for no part of the answer."""
        self.send(api_of(self._request.rel_url.raw_path).sign_of_life(self._request.headers))

    def begin(self, status: int, header_lines: bytes) -> None:
        """The head goes out with the first `send`, in one write."""
        framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        self._set_head(status, header_lines, framing)

    def send(self, data: bytes, last: bool = False) -> None:
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if last:
            self.ended = True
            if self._chunked:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        if not self._socket.is_closing():
            self._socket.write(data)

    def send_framed(self, chunk: bytes) -> None:
        """`send` for the middle of a reply, of one whole HTTP chunk."""
        if not self._socket.is_closing():
            self._socket.write(chunk if self._chunked else chunk.partition(b"\r\n")[2][:-2])

    def close(self) -> web.StreamResponse:
        """What the handler returns. A reply that did not end is cut off, for the client to see."""
        if not self.ended:
            self._socket.abort()
        if self._keep_alive and self.ended:
            self.connection.end_answer()
            return SENT
        return SENT_AND_CLOSING

    def _set_head(self, status: int, header_lines: bytes, framing: bytes) -> None:
        self.status = status
        self.connection.awaits_status = False
        if self.connection.listener.draining or not self._request.content.is_eof():
            self._keep_alive = False
        end = b"\r\n" if self._keep_alive else b"connection: close\r\n\r\n"
        self._head = b"".join((status_line(status), header_lines, self._own_lines, framing, end))
