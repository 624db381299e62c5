"""An engine that writes whatever bytes a test tells it to, and records what it was sent."""

import asyncio
import json
from dataclasses import dataclass

from multidict import CIMultiDict

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
DONE = b"data: [DONE]\n\n"


def event(fields, name=None):
    return (f"event: {name}\n" if name else "").encode() + b"data: %b\n\n" % to_json(fields)


def to_json(fields):
    return json.dumps(fields, separators=(",", ":")).encode()


def chat_event(content=None, finish=None, id="chat-1", **delta):
    delta = delta if content is None else {**delta, "content": content}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return event({"id": id, "object": "chat.completion.chunk", "created": 1, "choices": [choice]})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@dataclass
class Call:
    """One request, and the means to answer it."""

    method: str
    target: str
    headers: CIMultiDict
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    earlier_on_connection: int
    closed_by_router: bool = False

    @property
    def json(self):
        return json.loads(self.body)

    def write(self, data):
        self.writer.write(data)

    def reply(self, body, status=200, headers=b""):
        body = body if isinstance(body, bytes) else to_json(body)
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n%b\r\n"
        self.write(head % (status, len(body), headers) + body)

    def begin(self, *events):
        self.write(STREAM_HEAD)
        self.send(*events)

    def send(self, *events):
        self.write(b"".join(map(chunk, events)))

    def end(self, *events):
        self.send(*events, b"")

    def die(self):
        self.writer.close()

    async def hang(self):
        try:
            await self.reader.read()
        finally:
            self.closed_by_router = True


async def answer(call):
    if call.body and call.json.get("stream"):
        call.begin(chat_event("", role="assistant"), chat_event("Hello"))
        call.end(chat_event(" there", "stop"), DONE)
    else:
        message = {"role": "assistant", "content": "Hello there"}
        call.reply({"id": "chat-1", "choices": [{"index": 0, "message": message}]})


async def read_body(reader, headers):
    if "transfer-encoding" not in headers:
        return await reader.readexactly(int(headers.get("content-length", 0)))
    body = bytearray()
    while part := (await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2]:
        body += part
    return bytes(body)


class ScriptedEngine:
    def __init__(self, script=answer):
        self.script = script
        self.calls = []
        self.connections = 0
        self._handlers = {}

    async def start(self, tls=None):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", 0, ssl=tls, backlog=4096, limit=1 << 20
        )
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        return self

    async def close(self):
        self._server.close()
        for task, writer in self._handlers.items():
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    async def _serve(self, reader, writer):
        self.connections += 1
        self._handlers[asyncio.current_task()] = writer
        served = 0
        try:
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                start, *lines = head.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
                headers = CIMultiDict(line.split(": ", 1) for line in lines)
                body = await read_body(reader, headers)
                call = Call(*start.split()[:2], headers, body, reader, writer, served)
                self.calls.append(call)
                await self.script(call)
                served += 1
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            del self._handlers[asyncio.current_task()]
