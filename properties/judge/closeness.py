"""How close a tensor came, in the terms that reports use. None of it decides a verdict."""

import functools
import math

import numpy as np

from sparsecheck.properties.judge.errors import Errors
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.portable import beside, cast, namespace, on_host, row_dots
from sparsecheck.spec.precision import ASSERT_CLOSE_RTOL
from sparsecheck.spec.verdict import Closeness

_SKETCH = 8
_PERIOD = 65_537  # a prime, so that the signs line up with no tensor's shape


class ClosenessTally:
    """Takes a tensor's rows in any order. Only elements finite on both sides count."""

    def __init__(self, dtype: str) -> None:
        self._rtol, self._count = ASSERT_CLOSE_RTOL[dtype], 0
        self._squares = np.zeros(3)  # of the shares, the errors and the truth
        self._largest = np.zeros(3)  # absolute, atol, and atol_and_rtol
        self._signed_sums = np.zeros(_SKETCH)

    def add(self, rows: Integers, errors: Errors) -> None:
        """errors: [rows, columns]"""
        signed, distance, size = errors.signed_shares, errors.distance, errors.size
        xp, columns = namespace(signed), signed.shape[1]
        squares = (row_dots(flat := x.reshape(-1), flat) for x in (signed, distance, size))
        needed = distance, distance - self._rtol * size, distance / (1 + size)
        found = on_host(xp.stack([*squares, *(each.max() for each in needed)]))
        self._squares += found[:3]
        np.maximum(self._largest, found[3:], out=self._largest)

        # An element's sign and its sum follow from its place in the flattened tensor.
        firsts, slots, offsets = rows * columns, np.arange(_SKETCH)[:, None], np.arange(columns)
        places = beside(signed, firsts % _PERIOD)[:, None] + beside(signed, offsets)
        is_first_slot = beside(signed, firsts % _SKETCH) == beside(signed, slots)
        signs = beside(signed, _signs(periods=2 + columns // _PERIOD))
        sums = cast(is_first_slot, "float64") @ (signs[places] * signed)
        np.add.at(self._signed_sums, ((slots + offsets) % _SKETCH).ravel(), on_host(sums).ravel())
        self._count += len(rows) * columns

    def closeness(self) -> Closeness:
        shares, error, truth = np.sqrt(self._squares).tolist()
        absolute, atol, atol_and_rtol = self._largest.tolist()
        root = math.sqrt(max(1, self._count))
        # Sums with fixed random signs. Two sketches lie about as far apart as their errors.
        sums = self._signed_sums / root
        return Closeness(
            rms_share=shares / root,
            absolute=absolute,
            relative=error / truth if truth else 0.0,
            atol=atol,
            atol_and_rtol=atol_and_rtol,
            sketch=tuple(float(f"{value:.4g}") for value in sums),
        )


@functools.cache
def _signs(periods: int) -> Floats:
    """A row starts in the first period, and may reach into the next ones."""
    period = np.where(Noise(0, "sketch").uniform(_PERIOD) < 0.5, -1.0, 1.0)
    return np.tile(period, periods)
