"""Random choices that depend only on the numbers and names that they are given."""

import zlib

import numpy as np

from attncc.core import dtypes

_FRESH_VALUES = 2**18 + 3  # a larger array repeats these, with a period that no row or tile shares
INT8_UNIT = 48  # what 1 is stored as in an int8 cache


def poison(x):
    """What fills the storage that must reach no result. An int8 cache has no NaN."""
    return -128 if x.dtype == np.int8 else np.nan


class Dice:
    def __init__(self, *keys):
        self.rng = np.random.default_rng([zlib.crc32(x.encode()) if isinstance(x, str) else x for x in keys])

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, least, greatest):
        return int(self.rng.integers(least, greatest + 1))

    def length(self, least, greatest):
        """Half are within one of the edge of a tile."""
        tile = self.pick(16, 32, 64, 64, 128, 128, 192)
        near_edge = tile * self.between(least // tile, greatest // tile + 1) + self.pick(-1, 0, 0, 1)
        return near_edge if self.chance(0.6) and least <= near_edge <= greatest else self.between(least, greatest)

    def normal(self, shape, dtype):
        fresh = self.rng.standard_normal(min(int(np.prod(shape)), _FRESH_VALUES))
        if dtype == "i8":
            fresh = np.rint(fresh * INT8_UNIT).clip(-128, 127)
        return np.resize(fresh.astype(dtypes.NUMPY[dtype]), shape)
