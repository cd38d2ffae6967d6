"""How close a tensor came, in the terms that reports use. None of it decides a verdict."""

import functools
import math

import numpy as np

from sparsecheck.properties.judge.errors import PIECE, Errors
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import ASSERT_CLOSE_RTOL
from sparsecheck.spec.verdict import Closeness

_SKETCH = 8
_PERIOD = 65_537  # a prime, so that the signs line up with no tensor's shape


class ClosenessTally:
    """Takes a flattened tensor piece by piece. Only elements finite on both sides count."""

    def __init__(self, dtype: str) -> None:
        self._rtol, self._count = ASSERT_CLOSE_RTOL[dtype], 0
        self._squares = np.zeros(3)  # of the shares, the errors and the truth
        self._largest = np.zeros(3)  # absolute, atol, and atol_and_rtol
        self._signed_sums = np.zeros(PIECE)

    def add(self, errors: Errors) -> None:
        signed, distance, size = errors.signed_shares, errors.distance, errors.size
        self._squares += signed @ signed, distance @ distance, size @ size
        needed = distance, distance - self._rtol * size, distance / (1 + size)
        np.maximum(self._largest, [each.max() for each in needed], out=self._largest)
        signs = _signs()[self._count % _PERIOD :][: len(signed)]
        self._signed_sums[: len(signed)] += signs * signed
        self._count += len(signed)

    def closeness(self) -> Closeness:
        shares, error, truth = np.sqrt(self._squares).tolist()
        absolute, atol, atol_and_rtol = self._largest.tolist()
        root = math.sqrt(max(1, self._count))
        # Sums with fixed random signs. Two sketches lie about as far apart as their errors.
        sums = self._signed_sums.reshape(-1, _SKETCH).sum(axis=0) / root
        return Closeness(
            rms_share=shares / root,
            absolute=absolute,
            relative=error / truth if truth else 0.0,
            atol=atol,
            atol_and_rtol=atol_and_rtol,
            sketch=tuple(float(f"{value:.4g}") for value in sums),
        )


@functools.cache
def _signs() -> Floats:
    """A period and the start of the next, so that any piece's signs are one slice."""
    period = np.where(Noise(0, "sketch").uniform(_PERIOD) < 0.5, -1.0, 1.0)
    return np.resize(period, _PERIOD + PIECE)
