"""The gate for errors that are within budget everywhere, but systematic.

It looks only at tensors whose rounding errors are known to be small and independent. Elsewhere a
right kernel's errors are systematic too.
"""

import numpy as np

from sparsecheck.oracle import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.precision import Precision

RMS_LIMIT = 1.0  # in σ, which is itself more than twice a right kernel's typical error
MIN_ROWS = 64
_STANDARD_ERRORS = 6.0
_WELL_CONDITIONED = 8.0  # the most that σ may be, in units of the tensor's own rounding
_SPREAD_LOGITS = 0.2  # how far out must respond to the scale; nearly equal weights round alike


def systematic_error(name: str, error: Floats, truth: Truth, precision: Precision) -> str:
    """Describe a systematic `error` in one tensor, or return nothing."""
    if not truth.independent:
        return ""
    value, sigma = truth.values[name], truth.sigmas[name]
    live = (sigma > 0).all(axis=2)
    if live.sum() < MIN_ROWS:
        return ""
    # The first token sees one key and outweighs the rest, so rows are compared by their median.
    size = _row_norms(value)[live] + 1e-150
    if np.median(_row_norms(sigma)[live] / size) > _WELL_CONDITIONED * precision.roundoff:
        return ""
    out = _row_norms(truth.values["out"])
    response = _row_norms(truth.scale_slope)[out > 0] / out[out > 0]
    if not len(response) or np.median(response) < _SPREAD_LOGITS:
        return ""

    sigma = sigma[live]
    deviations = error[live] / sigma
    directions = {"the softmax scale": truth.scale_slope} if name == "out" else {}
    biases = {
        subject: _bias(deviations, direction[live] / sigma)
        for subject, direction in {**directions, "every value": value}.items()
    }
    # One rounding of a shared factor, such as the scale, is allowed.
    allowed = precision.bias * precision.roundoff
    found = {s: b for s, b in biases.items() if abs(b[0]) - _STANDARD_ERRORS * b[1] > allowed}
    if found:
        subject = min(found, key=lambda s: found[s][1] / abs(found[s][0]))
        return f"every element is within budget, but {subject} is off by {found[subject][0]:+.2%}"
    rms = float(np.sqrt(np.mean(deviations**2)))
    if rms > RMS_LIMIT:
        return f"every element is within budget, but the RMS error is {rms:.2f}σ; expected below 1σ"
    return ""


def _bias(deviations: Floats, direction: Floats) -> tuple[float, float]:
    """The multiple of `direction` in `deviations` [rows, channels], and its standard error."""
    weights, projections = (direction**2).sum(axis=1), (deviations * direction).sum(axis=1)
    if not weights.any():
        return 0.0, 0.0
    slope = projections.sum() / weights.sum()
    # Errors within a row are related, so each row counts as one observation.
    return float(slope), float(np.linalg.norm(projections - slope * weights) / weights.sum())


def _row_norms(tensor: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("thc,thc->th", tensor, tensor))
    return norms
