"""The lines of a text file, however it was saved: gzip, UTF-16, a byte-order mark, CRLF."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from kvroute_common.errors import UserError

# Room for a million-token prompt with a few images.
MAX_LINE_CHARACTERS = 64 * 2**20

_GZIP_MAGIC = b"\x1f\x8b"
# Files joined with `cat` have a byte-order mark in mid-file, and DOS tools end one with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\x1a\xa0"
# Comments, and the fences around text that was copied from Markdown.
_SKIPPED = ("#", "//", "```")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Skips blank lines and comments. Bytes that are not text come through as lone surrogates."""
    try:
        with path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            encoding = json.detect_encoding(binary.peek(4)[:4])
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as text:
                yield from _lines(text, path)
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error


def _lines(text: io.TextIOBase, path: Path) -> Iterator[tuple[int, str]]:
    for number in count(1):
        line = text.readline(MAX_LINE_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters long")
        if (line := line.strip(_PADDING)) and not line.startswith(_SKIPPED):
            yield number, line
