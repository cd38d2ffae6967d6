"""Each element's error, and its share of the tolerance."""

from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats

PIECE = 2**14  # elements judged at a time, so that every pass over them stays in cache


class Errors(NamedTuple):
    """All but `shares` are 0 where they would not be finite."""

    shares: Floats  # above 1 fails
    signed_shares: Floats
    distance: Floats
    size: Floats  # of the expected value


def errors_of(got: Floats, expected: Floats, tolerance: Floats, largest: float) -> Errors:
    """`largest` is the last value that the result's dtype holds."""
    with np.errstate(all="ignore"):
        error = got - expected
        signed = error / tolerance
    errors = Errors(np.abs(signed), signed, np.abs(error, out=error), np.abs(expected))
    if np.isfinite(errors.shares.max(initial=0.0)):
        return errors

    # A zero tolerance, or a non-finite value on either side.
    undecided = ~np.isfinite(signed)
    signed[undecided] = errors.shares[undecided] = 0.0
    undecided &= errors.distance != 0
    if undecided.any():
        a, b, allowed = got[undecided], expected[undecided], tolerance[undecided]
        agree = (a == b) | (np.isnan(a) & np.isnan(b))
        # A right kernel overflows where the tolerance reaches past the dtype's range.
        beyond_range = (np.abs(b) + allowed > largest) & np.isfinite(allowed)
        agree |= beyond_range & ((np.sign(a) == np.sign(b)) | (allowed > np.abs(b)))
        errors.shares[undecided] = np.where(agree, 0.0, np.inf)
        not_finite = ~np.isfinite(errors.distance)
        errors.distance[not_finite] = errors.size[not_finite] = 0.0
    return errors
