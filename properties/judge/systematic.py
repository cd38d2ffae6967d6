"""The gate for errors that are within tolerance everywhere, but systematic.

A right kernel's errors are systematic too where tokens are alike, rows are few or a result is
ill-conditioned. The gate widens by as much, so that it still applies there.
"""

import math
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle import Truth
from sparsecheck.properties.judge.errors import PIECE
from sparsecheck.spec.arrays import Floats, row_dots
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


def systematic_error(name: str, got: Floats, truth: Truth, precision: Precision) -> Gate:
    got, value, sigma = (_rows(each) for each in (got, truth.values[name], truth.sigmas[name]))
    is_spread = truth.response_to_scale >= _SPREAD_LOGITS
    directions = {"every value": value}
    if name == "out" and is_spread:
        directions["the softmax scale"] = _rows(truth.scale_slope)
    counts, squares = np.zeros((2, len(sigma)))
    weights, projections = np.zeros((2, len(directions), len(sigma)))
    step = max(1, PIECE // max(1, sigma.shape[1]))
    for start in range(0, len(sigma), step):
        rows = slice(start, start + step)
        is_live = (sigma[rows] > 0) & (sigma[rows] < np.inf) & np.isfinite(got[rows])
        per_sigma = np.divide(1, sigma[rows], out=np.zeros(is_live.shape), where=is_live)
        deviations = np.where(is_live, got[rows] - value[rows], 0.0) * per_sigma
        counts[rows], squares[rows] = is_live.sum(axis=1), row_dots(deviations, deviations)
        for number, direction in enumerate(directions.values()):
            scaled = np.where(is_live, direction[rows], 0.0) * per_sigma
            weights[number, rows] = row_dots(scaled, scaled)
            projections[number, rows] = row_dots(deviations, scaled)

    alike = max(1.0, truth.multiplicity / _UNRELATED)
    is_clear = weights[0] * _CLEAR**2 > counts
    # One rounding of a shared factor, such as the scale, is allowed. Equal weights add two more.
    shared = precision.roundoff * (precision.bias + 2 * (not is_spread))
    biases = {
        subject: _bias(weight[is_clear], projection[is_clear], counts[is_clear], alike, precision)
        for subject, weight, projection in zip(directions, weights, projections, strict=True)
        if weight[is_clear].any()
    }
    least = shared + biases["every value"].margin if biases else None
    found = {s: bias for s, bias in biases.items() if abs(bias.slope) > shared + bias.margin}
    if found:
        subject = max(found, key=lambda subject: found[subject].explained)
        slope, margin, _ = found[subject]
        failure = f"every element is within tolerance, but {subject} is off by {slope:+.2%}"
        return Gate(failure, abs(slope) / (shared + margin), least)
    return _excess_noise(squares[counts > 0], counts[counts > 0], alike)._replace(least=least)


class _Bias(NamedTuple):
    slope: float  # the multiple of a direction in the deviations
    margin: float  # how large a right kernel's may be, beside one shared rounding
    explained: float  # of the squared deviations


def _bias(
    weights: Floats, projections: Floats, counts: Floats, alike: float, precision: Precision
) -> _Bias:
    """All three arrays are [rows]. Errors within a row are related, so a row is one observation."""
    total = weights.sum()
    shares, slope = weights / total, projections.sum() / total
    observations = max(1.0, 1 / (shares @ shares) / alike)
    relative_sigma = math.sqrt(shares @ counts / (shares @ weights))
    scatter = np.linalg.norm(projections - slope * weights) / total
    standard_error = min(scatter * math.sqrt(alike), relative_sigma) if scatter else 0.0
    standard_error += relative_sigma / 2 / observations
    one_way = 0.6 * max(0.0, relative_sigma - _WELL_CONDITIONED * precision.roundoff)
    return _Bias(float(slope), _STANDARD_ERRORS * standard_error + one_way, slope**2 * total)


def _excess_noise(squares: Floats, counts: Floats, alike: float) -> Gate:
    """Over all rows and in each stretch of them: a long sum may be wrong at a few keys only."""
    for size in (len(counts), _STRETCH) if len(counts) else ():
        starts = np.arange(0, max(1, len(counts) - size + 1), size)
        rms = math.sqrt((np.add.reduceat(squares, starts) / np.add.reduceat(counts, starts)).max())
        limit = 1 + math.sqrt(min(1.0, alike / min(size, len(counts))))
        if rms > limit:
            where = "" if size == len(counts) else f" in {size} neighbouring rows"
            failure = f"the RMS error is {rms:.2f}σ{where}; expected below {limit:.2f}σ"
            return Gate(f"every element is within tolerance, but {failure}", rms / limit)
    return Gate()


def _rows(tensor: Floats) -> Floats:
    return tensor.reshape(-1, tensor.shape[-1])
