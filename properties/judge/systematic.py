"""The gate for errors that are within tolerance everywhere, but systematic.

A right kernel's errors are systematic too where tokens are alike, rows are few or a result is
ill-conditioned. The gate widens by as much, so that it still applies there.
"""

import math
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.portable import (
    beside,
    cast,
    namespace,
    row_dots,
    row_sums,
    zeros_beside,
)
from sparsecheck.spec.precision import Precision

_STANDARD_ERRORS = 6.0
_UNRELATED = 4.0  # the multiplicity that chance can reach
_CLEAR = 0.1  # the most that σ may be of a row's values, for its errors to be those of rounding
_WELL_CONDITIONED = 6.0  # in roundoffs. What σ has beyond that may all err one way
_SPREAD_LOGITS = 0.2  # how far out must respond to the scale; nearly equal weights round alike
_STRETCH = 16  # rows


class Gate(NamedTuple):
    failure: str = ""
    share: float = 0.0  # of what is allowed; above 1 fails
    least: float | None = None  # the smallest error in all values that fails; None if none would


class RowSums:
    """All that the gate needs of a tensor: a few sums over each row, in units of σ."""

    def __init__(self, rows: int, directions: int) -> None:
        """The errors are projected on the true values, and in out on its slope by the scale too."""
        self._shape = 2 + 2 * directions, rows
        self.by_row: Floats | None = None  # where the first rows that have an error lie

    def add(self, rows: Integers, got: Floats, sigma: Floats, *directions: Floats) -> None:
        """All are [rows, columns]."""
        xp, error = namespace(sigma), got - directions[0]
        is_live = (sigma > 0) & (sigma < math.inf) & xp.isfinite(got)
        if not is_live.all():
            if not is_live.any():
                return
            sigma = xp.where(is_live, sigma, math.inf)
            error, *directions = (xp.where(is_live, each, 0.0) for each in (error, *directions))  # type: ignore[assignment]
        per_sigma = 1 / sigma
        error *= per_sigma
        sums = [row_sums(cast(is_live, "float64")), row_dots(error, error)]
        for scaled in (direction * per_sigma for direction in directions):
            sums += row_dots(scaled, scaled), row_dots(error, scaled)
        if self.by_row is None:
            self.by_row = zeros_beside(sigma, *self._shape)
        self.by_row[:, beside(self.by_row, rows)] = beside(self.by_row, xp.stack(sums))


def responses_to_scale(out: Floats, slope: Floats) -> Integers:
    """How many of out's rows respond little to the scale, and how many enough. Zeros do neither."""
    of_out, of_slope = row_dots(out, out), row_dots(slope, slope)
    is_enough = of_slope >= _SPREAD_LOGITS**2 * of_out
    return np.array([int((flags & (of_out > 0)).sum()) for flags in (~is_enough, is_enough)])


def systematic_error(
    sums: RowSums, multiplicity: float, responses: Integers, precision: Precision
) -> Gate:
    is_spread = bool(responses[1] > responses[0])
    if sums.by_row is None:
        return Gate()
    counts, squares, *by_direction = sums.by_row
    weights, projections = by_direction[::2], by_direction[1::2]
    directions = ("every value", "the softmax scale")[: 1 + is_spread]
    alike = max(1.0, multiplicity / _UNRELATED)
    is_clear, is_live = _where(weights[0] * _CLEAR**2 > counts), _where(counts > 0)
    # One rounding of a shared factor, such as the scale, is allowed. Equal weights add two more.
    shared = precision.roundoff * (precision.bias + 2 * (not is_spread))
    biases = {
        subject: _bias(weight[is_clear], projection[is_clear], counts[is_clear], alike, precision)
        for subject, weight, projection in zip(directions, weights, projections, strict=False)
        if weight[is_clear].any()
    }
    least = shared + biases["every value"].margin if biases else None
    found = {s: bias for s, bias in biases.items() if abs(bias.slope) > shared + bias.margin}
    if found:
        subject = max(found, key=lambda subject: found[subject].explained)
        slope, margin, _ = found[subject]
        failure = f"every element is within tolerance, but {subject} is off by {slope:+.2%}"
        return Gate(failure, abs(slope) / (shared + margin), least)
    return _excess_noise(squares[is_live], counts[is_live], alike)._replace(least=least)


def _where(flags: Flags) -> Flags | slice:
    """Millions of rows are then mostly not copied."""
    return slice(None) if flags.all() else flags


class _Bias(NamedTuple):
    slope: float  # the multiple of a direction in the deviations
    margin: float  # how large a right kernel's may be, beside one shared rounding
    explained: float  # of the squared deviations


def _bias(
    weights: Floats, projections: Floats, counts: Floats, alike: float, precision: Precision
) -> _Bias:
    """All three arrays are [rows]. Errors within a row are related, so a row is one observation."""
    total = float(weights.sum())
    shares, slope = weights / total, float(projections.sum()) / total
    observations = max(1.0, 1 / float(shares @ shares) / alike)
    relative_sigma = math.sqrt(shares @ counts / (shares @ weights))
    residuals = (projections - slope * weights) / total
    scatter = math.sqrt(residuals @ residuals)
    standard_error = min(scatter * math.sqrt(alike), relative_sigma) if scatter else 0.0
    standard_error += relative_sigma / 2 / observations
    one_way = 0.6 * max(0.0, relative_sigma - _WELL_CONDITIONED * precision.roundoff)
    return _Bias(slope, _STANDARD_ERRORS * standard_error + one_way, slope**2 * total)


def _excess_noise(squares: Floats, counts: Floats, alike: float) -> Gate:
    """Over all rows and in each stretch of them: a long sum may be wrong at a few keys only."""
    for size in (len(counts), _STRETCH) if len(counts) else ():
        rms = math.sqrt((_by_stretch(squares, size) / _by_stretch(counts, size)).max())
        limit = 1 + math.sqrt(min(1.0, alike / min(size, len(counts))))
        if rms > limit:
            where = "" if size == len(counts) else f" in {size} neighbouring rows"
            failure = f"the RMS error is {rms:.2f}σ{where}; expected below {limit:.2f}σ"
            return Gate(f"every element is within tolerance, but {failure}", rms / limit)
    return Gate()


def _by_stretch(by_row: Floats, size: int) -> Floats:
    """Sums over that many rows. The last has those too that are left over."""
    size = min(size, len(by_row))
    whole = len(by_row) // size * size
    sums = row_sums(by_row[:whole].reshape(-1, size))
    sums[-1] += by_row[whole:].sum()
    return sums
