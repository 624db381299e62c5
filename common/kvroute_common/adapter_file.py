"""The `--adapters-file`: a YAML or JSON list of adapters, each a name and a path."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec

MAX_FILE_BYTES = 2**20
# Within what a heartbeat lists.
MAX_ADAPTERS = 1000
MAX_NAME_LENGTH = 512

_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f]+\Z", max_length=MAX_NAME_LENGTH)]


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    name: _Text
    path: _Text


def read_adapters(file: Path) -> dict[str, str]:
    """Paths by name. A missing file lists none. Raises ValueError, naming the cause."""
    try:
        with file.open("rb") as opened:
            return _parse(opened.read(MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"--adapters-file {file} cannot be used: {error}") from error


# A router reads one file for each of its pools, every second.
@lru_cache(maxsize=256)
def _parse(content: bytes) -> dict[str, str]:
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
    entries = msgspec.convert(msgspec.yaml.decode(content) or [], list[_Entry])
    paths = {entry.name: entry.path for entry in entries}
    if len(paths) < len(entries):
        raise ValueError("two adapters have the same name")
    if len(paths) > MAX_ADAPTERS:
        raise ValueError(f"it lists more than {MAX_ADAPTERS} adapters")
    return paths
