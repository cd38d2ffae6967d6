"""What a right kernel loses when it widens fp8 keys and values to the case's dtype."""

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention

_TYPICAL = 0.5  # of a rounding's bound


def key_doubt(problem: Attention) -> Floats | None:
    """[key tokens, Hkv, D]. A key that the dtype holds is the same however it is scaled."""
    if problem.quantized is None:
        return None
    k, precision = np.nan_to_num(problem.k), problem.precision
    if np.array_equal(precision.round(k), k):
        return None
    # Some kernels round the scale, and then its product.
    doubt: Floats = 2**0.5 * _TYPICAL * np.hypot(precision.roundoff * k, precision.underflow)
    return doubt


def least_value_scale(problem: Attention) -> float | None:
    """None without fp8, or without scales. Only one for each token is ever folded into p."""
    if problem.quantized is None or not problem.quantized.scales:
        return None
    scales = problem.quantized.scales.get("k" if problem.v_in_k else "v", np.ones(1))
    return float(scales.min(initial=1.0, where=scales > 0)) if scales.ndim == 3 else 1.0
