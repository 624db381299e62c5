"""Request bodies: decoding within limits, and edits that leave other fields' bytes alone."""

import gc
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from kvroute_common.wire import MALFORMED
from kvroute_router.base import forms
from kvroute_router.base.errors import ApiError
from kvroute_router.base.limits import (
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_STRINGS,
    MAX_JSON_VALUES,
    MAX_TOKENIZED_CHARS,
)

# As a value in `edit`, removes the field.
REMOVE = msgspec.UNSET

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},"'))
_PIECE_BYTES = 1 << 20
_FEW_CONTAINERS = 8
# A smaller body cannot take 100 MiB, and is far quicker to measure once it is decoded.
_MEASURED_FIRST_BYTES = 1_500_000
_VAST_TEXT_BYTES = 4 * MAX_TOKENIZED_CHARS
_MEDIA_KEYS = frozenset(("url", "data", "image_url", "audio_url", "video_url", "file_data"))


def decode(raw: bytes) -> dict[str, Any]:
    if is_large := len(raw) > _MEASURED_FIRST_BYTES:
        _check_shape(raw)
        raw = _without_vast_text(raw)
    try:
        body = _decode(raw)
    except MALFORMED as error:
        if not is_large:
            _check_shape(raw)
        cause = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if not (is_large or _has_few_containers(raw) or _is_plainly_small(body)):
        _check_shape(raw)
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return body


def _has_few_containers(raw: bytes) -> bool:
    """This spares a walk over a prompt's token ids. `find` is far quicker than `count`."""
    found = 0
    for bracket in b"[{":
        at = -1
        while found <= _FEW_CONTAINERS and (at := raw.find(bracket, at + 1)) >= 0:
            found += 1
    return found <= _FEW_CONTAINERS


def _is_plainly_small(document: object) -> bool:
    """Walks it a level at a time. `get_referents` lists what lists and dicts hold, in C."""
    level, values = [document], 1
    for _ in range(MAX_JSON_DEPTH):
        if not (level := gc.get_referents(*level)):
            return values <= MAX_JSON_CONTAINERS
        values += len(level)
    return False


def _mask_escapes(raw: bytes) -> bytes:
    """Leaves no quote but those around strings, and everything in its place."""
    return raw.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in raw else raw


def _without_vast_text(raw: bytes) -> bytes:
    """Stands plain text in for a string that fills the body and is too long to tokenize anyway.

    One emoji in it would make Python copy it twice, to four bytes a character.
    """
    if len(raw) <= _VAST_TEXT_BYTES:
        return raw
    masked, middle = _mask_escapes(raw), len(raw) // 2
    start, end = masked.rfind(b'"', 0, middle) + 1, masked.find(b'"', middle)
    is_plain = masked.find(b"\\u", start, end) < 0 and masked[start:end].isascii()
    if is_plain or end - start <= _VAST_TEXT_BYTES:
        return raw
    return raw[:start] + b"x" * (MAX_TOKENIZED_CHARS + 1) + raw[end:]


def _check_shape(raw: bytes) -> None:
    """Measures the document from its punctuation, before decoding spends memory on it."""
    unescaped = _mask_escapes(raw)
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
        if (
            values > MAX_JSON_VALUES
            or containers > MAX_JSON_CONTAINERS
            or quotes > 2 * MAX_JSON_STRINGS
        ):
            message = (
                f"The body has more than {MAX_JSON_VALUES} values, {MAX_JSON_STRINGS} strings "
                f"or {MAX_JSON_CONTAINERS} arrays and objects."
            )
            raise ApiError(413, "too_many_values", message)


def edit(raw: bytes, changes: Mapping[str, Any]) -> bytes:
    """Sets or removes top-level fields. The others keep their order and their bytes."""
    if not changes:
        return raw
    if forms.is_form(raw):
        return forms.edit(raw, changes)
    fields = {**_decode_fields(raw), **changes}
    return msgspec.json.encode(
        {name: value for name, value in fields.items() if value is not REMOVE}
    )


def append(raw: bytes, field: bytes) -> bytes:
    """Adds `"name":value` to an object that has other fields and not this, without parsing it."""
    return b"".join((memoryview(raw)[: raw.rindex(b"}")], b",", field, b"}"))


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
