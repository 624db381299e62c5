"""Small files of keys and certificates, which are read again and again."""

import codecs
from pathlib import Path

MAX_FILE_BYTES = 16 << 20


def read(path: Path) -> bytes:
    """Raises OSError or ValueError."""
    # A pipe can be read only once, and a device for ever.
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    return content


def lines(content: bytes) -> list[str]:
    """However an editor saved them. What is not text becomes U+FFFD, and spoils only its line."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
