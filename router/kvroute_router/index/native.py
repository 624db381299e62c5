"""The index in C. Its sources are in the repository's native/ folder."""

import numpy as np
from numpy.typing import NDArray

from kvroute_router.index._index import Index


class NativeIndex(Index):
    def match(self, hashes: bytes, /) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_depths(hashes), np.int32)
