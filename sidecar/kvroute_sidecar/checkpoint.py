"""The mirror on disk, so that a restarted sidecar still knows the engine's old, hot prefixes.

A file is MAGIC, the format version (u16), an XXH3-64 of the body, and the body as msgpack.
"""

import os
import struct
from pathlib import Path

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_common.wire import MALFORMED
from kvroute_sidecar.sequencer import Position

MAGIC = b"kvroute-mirror"
# Raise it when the block hashes change, or what is saved does other than by a field with a default.
FORMAT_VERSION = 1

_HEADER = struct.Struct(f"<{len(MAGIC)}sHQ")


class UnusableCheckpointError(ValueError):
    pass


class RankCheckpoint(msgspec.Struct, frozen=True):
    position: Position
    fallback: Position | None


class Checkpoint(msgspec.Struct, frozen=True):
    # The worker and the source of its events. Another's checkpoint is foreign.
    owner: tuple[str, ...]
    engine_started_at: float | None
    ranks: list[RankCheckpoint]


def encode(checkpoint: Checkpoint) -> bytes:
    body = msgspec.msgpack.encode(checkpoint)
    return _HEADER.pack(MAGIC, FORMAT_VERSION, xxh3_64_intdigest(body)) + body


def decode(data: bytes, owner: tuple[str, ...]) -> Checkpoint:
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise UnusableCheckpointError("it is not a checkpoint")
    _, version, checksum = _HEADER.unpack_from(data)
    body = memoryview(data)[_HEADER.size :]
    if version != FORMAT_VERSION:
        raise UnusableCheckpointError(f"its format is {version}, not {FORMAT_VERSION}")
    if xxh3_64_intdigest(body) != checksum:
        raise UnusableCheckpointError("it is torn or corrupt")
    try:
        checkpoint = msgspec.msgpack.decode(body, type=Checkpoint)
    except MALFORMED as error:
        raise UnusableCheckpointError(str(error)) from error
    if checkpoint.owner != owner:
        raise UnusableCheckpointError("it belongs to another worker or engine")
    return checkpoint


def write(path: Path, data: bytes) -> None:
    """Atomic. There is no fsync: a crash of the machine empties the engine's cache as well."""
    partial = path.with_suffix(".partial")
    # With tiny pages the file holds token ids, which are prompts.
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
    partial.replace(path)
