"""Request bodies: decoding within limits, and edits that leave other fields' bytes alone."""

import gc
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from kvroute_common.wire import MALFORMED
from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_VALUES

# As a value in `edit`, removes the field.
REMOVE = msgspec.UNSET

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},"'))
_PIECE_BYTES = 1 << 20
_MEDIA_KEYS = frozenset(("url", "data", "image_url", "audio_url", "video_url", "file_data"))


def decode(raw: bytes) -> dict[str, Any]:
    # A smaller body cannot take much memory, and is far quicker to measure once it is decoded.
    is_large = len(raw) > MAX_JSON_VALUES
    if is_large:
        _check_shape(raw)
    try:
        body = _decode(raw)
    except MALFORMED as error:
        if not is_large:
            _check_shape(raw)
        cause = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if not is_large and not _is_plainly_small(body, len(raw)):
        _check_shape(raw)
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return body


def _is_plainly_small(document: object, size_bytes: int) -> bool:
    """Walks it a level at a time. `get_referents` lists what lists and dicts hold, in C."""
    if size_bytes <= 2 * MAX_JSON_DEPTH:
        return True
    level, values = [document], 1
    for _ in range(MAX_JSON_DEPTH):
        if not (level := gc.get_referents(*level)):
            return values <= MAX_JSON_CONTAINERS
        values += len(level)
    return False


def _check_shape(raw: bytes) -> None:
    """Measures the document from its punctuation, before decoding spends memory on it."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in raw else raw
    depth = values = containers = quotes = 0
    for start in range(0, len(unescaped), _PIECE_BYTES):
        piece = unescaped[start : start + _PIECE_BYTES].translate(None, _NOT_PUNCTUATION)
        between_quotes = piece.split(b'"')
        structure = b"".join(between_quotes[quotes % 2 :: 2])
        quotes += len(between_quotes) - 1
        brackets = structure.replace(b",", b"")
        values += len(structure) - len(brackets)
        if brackets:
            opens = np.frombuffer(brackets, np.uint8) | 0x20 == ord("{")
            depths = depth + np.cumsum(np.where(opens, 1, -1))
            if depths.max() > MAX_JSON_DEPTH:
                message = f"The body is nested more than {MAX_JSON_DEPTH} levels deep."
                raise ApiError(400, "json_too_deep", message)
            depth = int(depths[-1])
            containers += int(opens.sum())
        if values > MAX_JSON_VALUES or containers > MAX_JSON_CONTAINERS:
            message = (
                f"The body has more than {MAX_JSON_VALUES} values "
                f"or {MAX_JSON_CONTAINERS} arrays and objects."
            )
            raise ApiError(413, "too_many_values", message)


def edit(raw: bytes, changes: Mapping[str, Any]) -> bytes:
    """Sets or removes top-level fields. The others keep their order and their bytes."""
    if not changes:
        return raw
    fields = {**_decode_fields(raw), **changes}
    return msgspec.json.encode(
        {name: value for name, value in fields.items() if value is not REMOVE}
    )


def text_chars(body: dict[str, Any]) -> int:
    """How much text a template could put in a prompt. Images, sounds and files are none."""
    chars, pending = 0, list[Any]([body])
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            chars += len(value)
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            chars += sum(map(len, value))
            pending += (v for k, v in value.items() if k not in _MEDIA_KEYS or type(v) is not str)
    return chars
