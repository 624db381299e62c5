"""Which holders have which blocks. A holder is one cache: a worker's rank, on one tier."""

from kvroute_router.index.base import BlockIndex
from kvroute_router.index.python import PythonIndex

__all__ = ["IMPLEMENTATION", "BlockIndex", "new_index"]

IMPLEMENTATION = "python"


def new_index() -> BlockIndex:
    return PythonIndex()
