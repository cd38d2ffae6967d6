"""How close a tensor came, in the terms that reports use. None of it decides a verdict."""

import functools

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import ASSERT_CLOSE_RTOL
from sparsecheck.spec.verdict import Closeness

_SKETCH = 8
_PERIOD = 65_537  # a prime, so that the signs line up with no tensor's shape


def closeness(got: Floats, expected: Floats, budget: Floats, dtype: str) -> Closeness:
    """Over the elements that are finite on both sides."""
    with np.errstate(all="ignore"):
        error = (got - expected).ravel()
        is_finite = np.isfinite(error)
        error[~is_finite] = 0.0
        size, distance = np.where(is_finite, np.abs(expected).ravel(), 0.0), np.abs(error)
        shares = np.divide(
            error, budget.ravel(), out=np.zeros_like(error), where=budget.ravel() > 0
        )
        norm = np.linalg.norm(size)
        return Closeness(
            rms_share=float(np.linalg.norm(shares) / np.sqrt(max(1, len(shares)))),
            absolute=float(distance.max(initial=0.0)),
            relative=float(np.linalg.norm(error) / norm) if norm else 0.0,
            atol=float((distance - ASSERT_CLOSE_RTOL[dtype] * size).max(initial=0.0)),
            atol_and_rtol=float((distance / (1 + size)).max(initial=0.0)),
            sketch=_sketch(shares),
        )


def _sketch(shares: Floats) -> tuple[float, ...]:
    """Sums with fixed random signs. Two sketches lie about as far apart as their errors."""
    length = -(-len(shares) // _SKETCH) * _SKETCH
    signed = np.resize(_signs(), length)
    signed[: len(shares)] *= shares
    signed[len(shares) :] = 0.0
    sums = signed.reshape(-1, _SKETCH).sum(axis=0) / np.sqrt(max(1, len(shares)))
    return tuple(float(f"{value:.4g}") for value in sums)


@functools.cache
def _signs() -> Floats:
    return np.where(Noise(0, "sketch").uniform(_PERIOD) < 0.5, -1.0, 1.0)
