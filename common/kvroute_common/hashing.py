"""The block hashes that sidecars and routers both compute.

A block's hash is XXH3-64 over its tokens as little-endian u32, seeded with its parent's hash.
Equal hashes therefore mean equal prefixes. Changing any of this breaks the wire and checkpoints.
"""

from array import array
from collections.abc import Iterable

import msgspec
from xxhash import xxh3_64_intdigest

from kvroute_common.native import choose

IMPLEMENTATION = choose("kvroute_common._hashing")
TOKEN_BYTES = 4


def python_pack_tokens(token_ids: Iterable[int]) -> bytes:
    """Raises TypeError or OverflowError for anything but integers that fit in a u32."""
    return array("I", token_ids).tobytes()


def pack_hashes(hashes: Iterable[int]) -> bytes:
    return array("Q", hashes).tobytes()


def unpack_hashes(packed: bytes) -> list[int]:
    return memoryview(packed).cast("Q").tolist()


def root_seed(adapter: str | None = None, salt: str | None = None) -> int:
    """The parent of a prompt's first block. Adapters and cache salts split an engine's cache."""
    if not adapter and not salt:
        return 0
    return xxh3_64_intdigest(msgspec.msgpack.encode((adapter or "", salt or "")))


def media_token(identifier: str) -> int:
    """Stands in for the first placeholder token of an image or other media item.

    The block that holds it, and so every block below, then depends on the item. No vocabulary
    reaches these ids, and they stop short of 2**32 - 1, which marks a block that matches nothing.
    """
    return 2**31 + xxh3_64_intdigest(identifier.encode(errors="replace")) % (2**31 - 1)


def python_chain(tokens: bytes, block_size: int, parent: int) -> bytes:
    """Packed hashes of the whole blocks in `tokens`."""
    if block_size < 1:
        raise ValueError(f"block size {block_size} is not positive")
    step = block_size * TOKEN_BYTES
    hashes = array("Q")
    for end in range(step, len(tokens) + 1, step):
        parent = xxh3_64_intdigest(tokens[end - step : end], parent)
        hashes.append(parent)
    return hashes.tobytes()


if IMPLEMENTATION == "native":
    from kvroute_common import _hashing

    chain = _hashing.chain

    def pack_tokens(token_ids: Iterable[int]) -> bytes:
        return _hashing.pack_list(token_ids) or python_pack_tokens(token_ids)

else:
    chain = python_chain
    pack_tokens = python_pack_tokens
