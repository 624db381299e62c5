"""The contract that the native and the Python index both keep."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class BlockIndex(Protocol):
    """Hashes are packed u64. Naming a holder that is not open is a ValueError.

    After a MemoryError a change may be partly applied, and the holder's digest then shows it.
    """

    def open(self) -> int:
        """A new, empty holder: the lowest number that is free."""

    def close(self, holder: int, /) -> None:
        """Hides the holder at once. Its memory and its number come back through `sweep`."""

    def sweep(self) -> bool:
        """Cleans up after closed holders for a millisecond or two; true if more is left."""

    def store(self, holder: int, hashes: bytes, /) -> None:
        """Blocks that the holder already has are ignored."""

    def remove(self, holder: int, hashes: bytes, /) -> None:
        """Blocks that the holder lacks are ignored."""

    def digest(self, holder: int, /) -> tuple[int, int]:
        """How many blocks the holder has, and the XOR of their hashes."""

    def match(self, hashes: bytes, /) -> NDArray[np.int32]:
        """By holder, how many leading blocks it has, up to its first hole.

        The array is the caller's own, and longer than every number that `open` has returned.
        """

    def __len__(self) -> int:
        """Distinct blocks, those of closed holders included until they are swept."""
