"""Properties of the parsing that the proxy does itself, shared by seeded tests and the fuzzer."""

import asyncio
import json
import re
from itertools import pairwise

from kvroute_router.base import bodies
from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_JSON_DEPTH
from kvroute_router.proxy.continuation import Transcript
from kvroute_router.proxy.upstream.connections import EngineConnection
from kvroute_router.requests import replies, sse


def cut(data, points):
    edges = sorted({0, len(data), *(point % (len(data) + 1) for point in points)})
    return [data[start:end] for start, end in pairwise(edges)]


def reference_payloads(stream):
    """The data that a client following the SSE standard would be handed."""
    found, data = [], []
    for line in re.split(rb"\r\n|\n|\r", stream)[:-1]:
        name, colon, value = line.partition(b":")
        if not line and data:
            found.append(b"\n".join(data))
            data = []
        elif name == b"data" and colon:
            data.append(value.removeprefix(b" "))
    return found


def check_event_splitting(pieces):
    """No byte is lost, and whenever the stream stops, an error event can follow what went out."""
    partial, sent, payloads = bytearray(), b"", []
    for piece in pieces:
        events = sse.take_whole_events(partial, piece)
        sent += events
        payloads += sse.payloads(events)
        assert reference_payloads(sent + b"data: error\n\n") == [*payloads, b"error"]
    assert sent + partial == b"".join(pieces)
    assert b"\n\n" not in partial
    assert b"\r\n\r\n" not in partial


def check_event_reading(events):
    """Whatever an engine sends, reading it raises nothing."""
    for payload in sse.payloads(events):
        event = replies.read(payload)
        assert isinstance(event.has_output, bool)
        assert 400 <= event.error_status < 600
        assert isinstance(event.is_opening, bool)
        event.update(replies.TokenCounts())
    transcript = Transcript()
    transcript.record(events)
    transcript.catch_up()
    assert (
        not sse.take_whole_events(partial := bytearray(), transcript.adapt(events)) or not partial
    )
    assert transcript.ending().endswith(b"data: [DONE]\n\n")


def depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


def check_body_decoding(raw):
    """A body is refused with a 4xx, or is read as Python's own decoder reads it."""
    try:
        body = bodies.decode(raw)
    except ApiError as error:
        assert 400 <= error.status < 500
        return
    assert body == json.loads(raw)
    assert depth(body) <= MAX_JSON_DEPTH
    assert json.loads(bodies.edit(raw, {"added": 1})) == {**body, "added": 1}


class Recorder(asyncio.Transport):
    """Stands on all three sides of an engine connection: its socket, its pool and its reader."""

    retired = closed = kept = False
    framed_chunks = 0

    def __init__(self):
        self.heads, self.body, self.endings = [], b"", []

    def write(self, _):
        pass

    def get_write_buffer_size(self):
        return 0

    def abort(self):
        self.closed = True

    def keep(self, _):
        self.kept = True

    def on_head(self, status, headers):
        self.heads.append((status, headers))

    def on_body(self, data, last):
        assert len(self.heads) == 1
        assert not self.endings
        self.body += data
        if last:
            self.endings.append("whole")

    def on_chunk(self, chunk):
        self.on_body(chunk.partition(b"\r\n")[2][:-2], False)
        self.framed_chunks += 1
        return True

    def fail(self, _):
        self.endings.append("failed")


def read_reply(pieces):
    """Feeds a connection and then closes it. Its reader must be told of one ending."""
    recorder = Recorder()
    connection = EngineConnection(recorder)
    connection.connection_made(recorder)
    connection.send(b"", b"", recorder)
    for piece in pieces:
        if not recorder.closed:
            connection.data_received(piece)
    connection.connection_lost(None)
    assert len(recorder.endings) == 1
    for _, headers in recorder.heads:
        assert not any(re.search(rb"[\r\n]", name + value) for name, value in headers)
    return recorder
