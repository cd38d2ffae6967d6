"""Each element's error, and its share of the tolerance."""

import math
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.portable import namespace


class Errors(NamedTuple):
    """All but `shares` are 0 where they would not be finite."""

    shares: Floats  # above 1 fails
    signed_shares: Floats
    distance: Floats
    size: Floats  # of the expected value


def errors_of(got: Floats, expected: Floats, tolerance: Floats, largest: float) -> Errors:
    """`largest` is the last value that the result's dtype holds."""
    xp = namespace(expected)
    with np.errstate(all="ignore"):
        error = got - expected
        signed = error / tolerance
    errors = Errors(abs(signed), signed, abs(error), abs(expected))
    if 0 in error.shape or math.isfinite(errors.shares.max()):
        return errors

    # A zero tolerance, or a non-finite value on either side.
    undecided = ~xp.isfinite(signed)
    signed[undecided] = errors.shares[undecided] = 0.0
    undecided &= errors.distance != 0
    if undecided.any():
        a, b, allowed = got[undecided], expected[undecided], tolerance[undecided]
        agree = (a == b) | (xp.isnan(a) & xp.isnan(b))
        # A right kernel overflows where the tolerance reaches past the dtype's range.
        beyond_range = (abs(b) + allowed > largest) & xp.isfinite(allowed)
        agree |= beyond_range & ((xp.sign(a) == xp.sign(b)) | (allowed > abs(b)))
        errors.shares[undecided] = xp.where(agree, xp.zeros_like(b), math.inf)
        not_finite = ~xp.isfinite(errors.distance)
        errors.distance[not_finite] = errors.size[not_finite] = 0.0
    return errors
