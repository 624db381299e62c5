"""Which holders have which blocks. A holder is one cache: a worker's rank, on one tier."""

import secrets

from kvroute_common.native import choose
from kvroute_router.index.base import BlockIndex
from kvroute_router.index.python import PythonIndex

__all__ = ["IMPLEMENTATION", "BlockIndex", "new_index"]

IMPLEMENTATION = choose("kvroute_router.index._index")


def new_index() -> BlockIndex:
    if IMPLEMENTATION == "python":
        return PythonIndex()
    from kvroute_router.index.native import NativeIndex

    return NativeIndex(seed=secrets.randbits(64))
