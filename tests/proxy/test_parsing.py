import json
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_router.base import bodies
from kvroute_router.base.errors import ApiError, EngineFailure
from kvroute_router.base.limits import MAX_EVENT_BYTES, MAX_JSON_DEPTH, MAX_TOKENIZED_CHARS
from kvroute_router.requests import sse
from support import parsing
from support.scripted import chunk

points = st.lists(st.integers(0, 400), max_size=12)
sse_soup = st.lists(
    st.sampled_from([b"\n", b"\r", b"\r\n", b"\n\n", b"data: ", b"data:", b":", b"event: e", b"x"]),
    max_size=30,
).map(b"".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('[]{}",\\ab', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["choices", "delta", "content", "usage", "error", "role", "text", '"']),
            inner,
            max_size=3,
        )
    ),
    max_leaves=12,
)


@given(sse_soup, points)
def test_only_whole_events_leave_however_the_stream_is_cut(stream, points):
    parsing.check_event_splitting(parsing.cut(stream, points))


def test_an_endless_event_fails_the_stream():
    with pytest.raises(EngineFailure, match="too large"):
        sse.take_whole_events(bytearray(), b"x" * (MAX_EVENT_BYTES + 1))


@given(st.lists(json_values, max_size=3))
def test_events_of_any_shape_can_be_read(values):
    parsing.check_event_reading(b"".join(sse.event(json.dumps(v).encode()) for v in values))


@st.composite
def framed_replies(draw):
    parts = draw(st.lists(st.sampled_from([b"0\r\n\r\n", b"\r\n", b"ab", b"HTTP/1.1"]), max_size=6))
    body = b"".join(parts)
    framing = draw(st.sampled_from(["chunked", "trailers", "sized", "until close"]))
    rest = {
        "chunked": b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(map(chunk, [*parts, b""])),
        "trailers": b"transfer-encoding: chunked\r\n\r\n%b0;x=y\r\nsum: 1\r\n\r\n"
        % b"".join(map(chunk, parts)),
        "sized": b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
        "until close": b"\r\n" + body,
    }[framing]
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n"]))
    return interim + b"HTTP/1.1 200 OK\r\nX-A: b\r\n" + rest, body, framing


@given(framed_replies(), points)
def test_a_reply_reads_the_same_however_it_is_framed_and_cut(reply, points):
    wire, body, framing = reply
    read = parsing.read_reply(parsing.cut(wire, points))
    ((status, headers),) = read.heads
    assert (status, headers[0], read.body, read.endings) == (200, (b"x-a", b"b"), body, ["whole"])
    assert not {b"link", b"sum"} & dict(headers).keys()
    assert read.kept == (framing != "until close")


EVENT = b"data: 1\n\n"


@given(st.lists(st.lists(st.sampled_from([EVENT, chunk(EVENT), b"\r\n"]), min_size=1)), st.data())
def test_chunks_that_pass_the_parser_by_are_never_text_that_looks_like_one(chunks, data):
    parts = [b"".join(pieces) for pieces in [[EVENT], *chunks]]
    reads = [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"]
    for pieces, part in zip([[EVENT], *chunks], parts, strict=True):
        is_cut = data.draw(st.booleans())
        reads += [b"%x\r\n" % len(part), *pieces, b"\r\n"] if is_cut else [chunk(part)]
    read = parsing.read_reply([*reads, *[chunk(EVENT)] * 2, chunk(b"")])
    assert (read.body, read.endings) == (b"".join(parts) + 2 * EVENT, ["whole"])
    assert read.framed_chunks


@given(framed_replies().filter(lambda reply: reply[2] != "until close"), st.integers(1, 200))
def test_a_truncated_reply_never_looks_whole(reply, missing):
    read = parsing.read_reply([reply[0][:-missing]])
    assert (read.endings, read.kept) == (["failed"], False)


@given(framed_replies(), st.integers(0, 200), st.binary(max_size=4), points)
def test_a_damaged_reply_ends_exactly_once(reply, at, noise, points):
    wire = reply[0][:at] + noise + reply[0][at + 1 :]
    assert len(parsing.read_reply(parsing.cut(wire, points)).endings) == 1


def test_a_second_reply_to_one_request_spoils_the_connection():
    reply = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
    read = parsing.read_reply([reply + reply])
    assert (read.body, read.kept, read.closed) == (b"ok", False, True)


@given(json_values, st.integers(MAX_JSON_DEPTH - 6, MAX_JSON_DEPTH + 1))
def test_depth_is_measured_exactly_whatever_the_strings_hold(value, wrappers):
    for _ in range(wrappers):
        value = {'\\"{[': value}
    raw = json.dumps(value).encode()
    if parsing.depth(value) <= MAX_JSON_DEPTH:
        assert bodies.decode(raw) == value
    else:
        with pytest.raises(ApiError, match="levels deep"):
            bodies.decode(raw)


BLOATED = {
    "one vast text": lambda: ["世" + "a" * (60 << 20) + "\n😀"],
    "short strings": lambda: ["世"] * 1_900_000,
}


@pytest.mark.parametrize("name", BLOATED)
def test_decoding_takes_a_bounded_multiple_of_a_body(name):
    raw = msgspec.json.encode({"model": "é", "prompt": BLOATED[name]()})
    tracemalloc.start()
    try:
        body = bodies.decode(raw)
        assert (body["model"], bodies.text_chars(body) > MAX_TOKENIZED_CHARS) == ("é", True)
    except ApiError as error:
        assert (error.code, name != "one vast text") == ("too_many_values", True)
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 5 * len(raw) + (100 << 20)


def test_brackets_in_a_string_of_many_megabytes_are_only_text():
    body = {"prompt": '[{,"' * 1_000_000, "stop": [["x"]]}
    assert bodies.decode(json.dumps(body).encode()) == body


@given(json_values, st.integers(0, 60), st.binary(max_size=2))
def test_a_damaged_body_is_refused_or_read_as_python_reads_it(value, at, noise):
    raw = json.dumps({"a": value}).encode()
    parsing.check_body_decoding(raw[:at] + noise + raw[at:])
