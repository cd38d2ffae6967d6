"""Random arrays that are the same on every machine and numpy release.

numpy promises stable bits but not stable distributions, and libm's last digit varies. So
everything here is exact arithmetic on raw PCG64 words.
"""

import copy
import math
import zlib

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers

_LANE_MEAN = 2 * 65535
_LANE_STD = 65536 / 3**0.5


class Noise:
    """One stream for each (seed, purpose), so that changing one tensor leaves the others alone."""

    def __init__(self, seed: int, purpose: str, skipping: int = 0) -> None:
        """It starts where it would be after `skipping` values."""
        self._bits = np.random.PCG64([seed, zlib.crc32(purpose.encode())])
        self._bits.advance(skipping)

    def reserve(self, values: int) -> "Noise":
        """A stream of the next `values`, for another thread. This one goes on after them."""
        reserved = copy.deepcopy(self)
        self._bits.advance(values)
        return reserved

    def _words(self, shape: tuple[int, ...]) -> "np.typing.NDArray[np.uint64]":
        return self._bits.random_raw(math.prod(shape)).reshape(shape)

    def uniform(self, *shape: int) -> Floats:
        """In [0, 1)."""
        words = self._words(shape)
        words >>= np.uint64(11)
        return words.view(np.int64) * 2.0**-53

    def below(self, bound: Integers | int, *shape: int) -> Integers:
        return (self.uniform(*shape) * bound).astype(np.int64)

    def normal(self, *shape: int) -> Floats:
        """Mean 0 and variance 1: the sum of a word's four 16-bit lanes."""
        halves = self._words((math.prod(shape),)).view(np.uint32)
        sums = halves >> np.uint32(16)
        sums += np.bitwise_and(halves, np.uint32(0xFFFF), out=halves)
        total: Floats = np.add(sums[::2], sums[1::2]).view(np.int32).astype(np.float64)
        total -= _LANE_MEAN
        total /= _LANE_STD
        return total.reshape(shape)
