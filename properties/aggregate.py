"""The gate for errors that are within budget everywhere, but systematic.

It looks only at tensors whose rounding errors are known to be small and independent. Elsewhere a
right kernel's errors are systematic too.
"""

import numpy as np

from sparsecheck.oracle import Truth
from sparsecheck.properties.errors import PIECE
from sparsecheck.spec.arrays import Floats, row_dots
from sparsecheck.spec.precision import Precision

RMS_LIMIT = 1.0  # in σ, which is itself more than twice a right kernel's typical error
MIN_ROWS = 64
_STANDARD_ERRORS = 6.0
_WELL_CONDITIONED = 8.0  # the most that σ may be, in units of the tensor's own rounding
_SPREAD_LOGITS = 0.2  # how far out must respond to the scale; nearly equal weights round alike


def systematic_error(name: str, got: Floats, truth: Truth, precision: Precision) -> str:
    """Describe a systematic error in one tensor, or return nothing."""
    if not truth.independent or truth.response_to_scale < _SPREAD_LOGITS:
        return ""
    got, value, sigma = (_rows(each) for each in (got, truth.values[name], truth.sigmas[name]))
    live = np.flatnonzero(sigma[:, 0] > 0)
    if len(live) < MIN_ROWS:
        return ""
    # The first token sees one key and outweighs the rest, so rows are compared by their median.
    spread = np.sqrt(row_dots(sigma, sigma)[live] / (row_dots(value, value)[live] + 1e-300))
    if np.median(spread) > _WELL_CONDITIONED * precision.roundoff:
        return ""

    directions = {"the softmax scale": _rows(truth.scale_slope)} if name == "out" else {}
    directions["every value"] = value
    weights, projections = np.zeros((2, len(directions), len(live)))
    squares, step = 0.0, max(1, PIECE // sigma.shape[1])
    for start in range(0, len(live), step):
        piece = slice(start, start + step)
        rows = piece if len(live) == len(sigma) else live[piece]
        per_sigma = 1 / sigma[rows]
        deviations = (got[rows] - value[rows]) * per_sigma
        squares += np.vdot(deviations, deviations)
        for number, direction in enumerate(directions.values()):
            scaled = direction[rows] * per_sigma
            weights[number, piece] = row_dots(scaled, scaled)
            projections[number, piece] = row_dots(deviations, scaled)
    biases = dict(zip(directions, map(_bias, weights, projections), strict=True))
    # One rounding of a shared factor, such as the scale, is allowed.
    allowed = precision.bias * precision.roundoff
    found = {s: b for s, b in biases.items() if abs(b[0]) - _STANDARD_ERRORS * b[1] > allowed}
    if found:
        subject = min(found, key=lambda s: found[s][1] / abs(found[s][0]))
        return f"every element is within budget, but {subject} is off by {found[subject][0]:+.2%}"
    rms = float(np.sqrt(squares / (len(live) * sigma.shape[1])))
    if rms > RMS_LIMIT:
        return f"every element is within budget, but the RMS error is {rms:.2f}σ; expected below 1σ"
    return ""


def _bias(weights: Floats, projections: Floats) -> tuple[float, float]:
    """The multiple of a direction in the deviations, and its standard error. Both are [rows]."""
    if not weights.any():
        return 0.0, 0.0
    slope = projections.sum() / weights.sum()
    # Errors within a row are related, so each row counts as one observation.
    return float(slope), float(np.linalg.norm(projections - slope * weights) / weights.sum())


def _rows(tensor: Floats) -> Floats:
    return tensor.reshape(-1, tensor.shape[-1])
