"""Reads JSON Lines: rows in Mooncake's format, perhaps in sessions, or a log of OpenAI requests."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvroute_bench.traces.lines import numbered_lines
from kvroute_bench.traces.recorded import refined
from kvroute_bench.traces.trace import CHUNK_TOKENS, Logged, Request, Trace
from kvroute_common.errors import UserError
from kvroute_router.recording.rows import MAX_OUTPUT_TOKENS

log = logging.getLogger(__name__)

MAX_REQUESTS = 5_000_000
DEFAULT_OUTPUT_TOKENS = 200
UNTIMED_REQUESTS_PER_SECOND = 10.0

# As milliseconds these would be a trace that starts on its twelfth day.
_UNIX_SECONDS = (1e9, 1e10)
_MAX_TIMESTAMP_MS = 1e13
# Rows further apart than this have timestamps of different kinds, such as 0 among Unix times.
_MAX_SPAN_DAYS = 366
# Fields that a log adds to a bare body, and that an engine may refuse.
_ABOUT_A_REQUEST = {"timestamp", "usage", "response", "delay", "reply_ms", "finish_reason"}

PromptLength = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
OutputLength = Annotated[int, msgspec.Meta(ge=0, le=MAX_OUTPUT_TOKENS)]


Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=_MAX_SPAN_DAYS * 86_400_000)]


class _Turn(msgspec.Struct):
    """What a row of either kind may say of its place in the session that it names."""

    delay: Milliseconds | None = None
    reply_ms: Milliseconds | None = None


class _MooncakeRow(msgspec.Struct):
    input_length: PromptLength
    output_length: OutputLength
    hash_ids: list[int | str]
    head_ids: str | None = None


class _Message(msgspec.Struct):
    role: str


class _LoggedBody(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)] | None = None
    prompt: str | list[Any] | None = None
    max_tokens: OutputLength | None = None
    max_completion_tokens: OutputLength | None = None


class _Usage(msgspec.Struct):
    completion_tokens: OutputLength | None = None
    output_tokens: OutputLength | None = None


def read_trace(path: Path, chunk_tokens: int = CHUNK_TOKENS, others: Sequence[Path] = ()) -> Trace:
    """`others` are read as if they were joined to its end."""
    parser = _RowParser(chunk_tokens)
    requests: list[Request] = []
    for each in (path, *others):
        for number, line in numbered_lines(each):
            try:
                request = parser.parse(_decode(line))._replace(line=number)
                _check_against(requests, request)
            except (ValueError, OverflowError, msgspec.MsgspecError) as error:
                raise UserError(f"{each}, line {number}: {error}") from error
            requests.append(request)
    if not requests:
        raise UserError(f"{path} has no requests")
    if parser.short_rows:
        log.warning(
            "%d rows have too few hash_ids for blocks of %d tokens, so the rest of their prompts "
            "counts as unshared; --trace-block-size sets another size",
            parser.short_rows,
            chunk_tokens,
        )
    if len(parser.head_ids) == len(requests) and chunk_tokens == CHUNK_TOKENS:
        finer = refined(requests, parser.head_ids)
        requests, chunk_tokens = finer.requests, finer.chunk_tokens
    return _in_order(requests, chunk_tokens)


def _decode(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise ValueError("expected one JSON object a line; jq -c '.[]' converts an array")
    try:
        # Python's own loggers write NaN, which only Python's own parser takes.
        row = json.loads(line.removesuffix(","), parse_constant=lambda _: None)
        # Raises for bytes that were not text.
        msgspec.json.encode(row)
    except UnicodeError:
        raise ValueError("not valid text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object a line ({error.msg}, column {error.colno})"
        ) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object a line")
    return row


def _check_against(earlier: list[Request], request: Request) -> None:
    if not earlier:
        return
    if len(earlier) == MAX_REQUESTS:
        raise ValueError(f"a trace can have at most {MAX_REQUESTS:,} requests")
    first = earlier[0]
    if bool(first.logged) != bool(request.logged):
        raise ValueError(
            f"OpenAI requests and Mooncake rows cannot be mixed; see line {first.line}"
        )
    if math.isnan(first.arrival_s) != math.isnan(request.arrival_s):
        raise ValueError(
            "either every row has a timestamp or none has (null and NaN do not count); "
            f"see line {first.line}"
        )
    if abs(request.arrival_s - first.arrival_s) > _MAX_SPAN_DAYS * 86_400:
        raise ValueError(
            f"its timestamp is over {_MAX_SPAN_DAYS} days from that of line {first.line}; "
            "give every row the same kind of timestamp"
        )


def _in_order(requests: list[Request], chunk_tokens: int) -> Trace:
    if math.isnan(requests[0].arrival_s):
        if any(each.delay_s is not None for each in requests):
            requests = _with_own_chunks(requests)
        else:
            log.info(
                "no timestamps: %g requests a second unless --rate", UNTIMED_REQUESTS_PER_SECOND
            )
        at_once = [each._replace(arrival_s=0.0) for each in requests]
        return Trace(at_once, chunk_tokens).at_rate(UNTIMED_REQUESTS_PER_SECOND)
    requests.sort(key=lambda each: each.arrival_s)
    start_s = requests[0].arrival_s
    shifted = [each._replace(arrival_s=round(each.arrival_s - start_s, 6)) for each in requests]
    return Trace(shifted, chunk_tokens)


def _with_own_chunks(requests: list[Request]) -> list[Request]:
    """Sessions that were recorded apart, on no common clock, each number their own blocks."""
    fresh = count()
    numbers = defaultdict[int | None, dict[int, int]](lambda: defaultdict(fresh.__next__))
    return [
        each._replace(chunks=tuple(map(numbers[each.session].__getitem__, each.chunks)))
        for each in requests
    ]


def _iso_seconds(timestamp: object) -> float:
    try:
        moment = datetime.fromisoformat(str(timestamp).strip())
    except ValueError:
        raise ValueError(
            f"timestamp {timestamp!r:.40} is neither a number nor an ISO 8601 time"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


class _RowParser:
    """Numbers the chunks of one file, whose own ids may be strings or 64-bit hashes.

    The file's first number decides the unit of its timestamps.
    """

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._fresh = count()
        self._numbers = defaultdict[str, int](self._fresh.__next__)
        self._sessions: dict[str, int] = {}
        self._units_per_second: int | None = None
        self.short_rows = 0
        self.head_ids: list[str] = []

    def parse(self, row: dict[str, Any]) -> Request:
        arrival_s = self._seconds(row.get("timestamp"))
        session, turn = None, _Turn()
        if (name := row.get("session_id")) is not None:
            session = self._sessions.setdefault(str(name), len(self._sessions))
            turn = msgspec.convert(row, _Turn, strict=False)
        if "hash_ids" in row or "input_length" in row:
            request = self._mooncake(arrival_s, msgspec.convert(row, _MooncakeRow, strict=False))
        else:
            request = _logged(arrival_s, row)
        return request._replace(
            session=session,
            delay_s=turn.delay and turn.delay / 1000,
            duration_s=turn.reply_ms and turn.reply_ms / 1000,
        )

    def _seconds(self, timestamp: object) -> float:
        """NaN for a row with no timestamp."""
        if timestamp is None:
            return math.nan
        try:
            moment = msgspec.convert(timestamp, float, strict=False)
        except msgspec.ValidationError:
            return _iso_seconds(timestamp)
        if not 0 <= moment < _MAX_TIMESTAMP_MS:
            raise ValueError(f"timestamp {moment:g} is not a time in milliseconds or Unix seconds")
        if self._units_per_second is None:
            self._units_per_second = 1 if _UNIX_SECONDS[0] <= moment < _UNIX_SECONDS[1] else 1000
        return moment / self._units_per_second

    def _mooncake(self, arrival_s: float, row: _MooncakeRow) -> Request:
        needed = math.ceil(row.input_length / self._chunk_tokens)
        if len(row.hash_ids) > needed:
            raise ValueError(
                f"{len(row.hash_ids)} hash_ids are too many for {row.input_length} tokens in "
                f"blocks of {self._chunk_tokens}; --trace-block-size sets another size"
            )
        if row.head_ids is not None:
            self.head_ids.append(row.head_ids)
        self.short_rows += len(row.hash_ids) < row.input_length // self._chunk_tokens
        chunks = tuple(map(self._numbers.__getitem__, map(str, row.hash_ids)))
        if len(chunks) < needed:
            chunks += (next(self._fresh),) * (needed - len(chunks))
        return Request(arrival_s, row.input_length, max(1, row.output_length), chunks)


def _logged(arrival_s: float, row: dict[str, Any]) -> Request:
    """A bare request body, or one wrapped as in OpenAI's batch files."""
    body = row.get("body") or row.get("request") or row
    if isinstance(body, str):
        body = _decode(body)
    known = msgspec.convert(body, _LoggedBody, strict=False)
    if not known.messages and not known.prompt:
        raise ValueError(
            "expected input_length, output_length and hash_ids, "
            "or an OpenAI request with messages or a prompt"
        )
    path = "/v1/chat/completions" if known.messages else "/v1/completions"
    fields = {key: value for key, value in body.items() if key not in _ABOUT_A_REQUEST}
    output_tokens = known.max_completion_tokens or known.max_tokens or DEFAULT_OUTPUT_TOKENS
    if (written := _written_tokens(row)) is not None:
        output_tokens = max(1, written)
        limit = "max_completion_tokens" if known.max_completion_tokens else "max_tokens"
        fields[limit] = output_tokens
    return Request(arrival_s, 0, output_tokens, logged=Logged(path, fields))


def _written_tokens(row: dict[str, Any]) -> int | None:
    """From the `usage` of the row, or of its `response` or that response's `body`."""
    holder: Any = row
    for inner in ("response", "body", None):
        if not isinstance(holder, dict):
            break
        if isinstance(holder.get("usage"), dict):
            usage = msgspec.convert(holder["usage"], _Usage, strict=False)
            return (
                usage.output_tokens if usage.completion_tokens is None else usage.completion_tokens
            )
        holder = holder.get(inner)
    return None
