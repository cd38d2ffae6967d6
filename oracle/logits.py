"""Logits as a kernel of one style forms them. Its roundings are known functions of the inputs.

Only a value that lies on a rounding boundary, to within float32's error, can go either way. Half
of that step is its *doubt*. n counts rows and m counts keys.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.portable import cast, namespace, row_dots, transposed
from sparsecheck.spec.precision import PRECISIONS, Precision
from sparsecheck.spec.styles import Style

FLOAT32_ERROR = 4 * 2.0**-23  # of a float32 dot product, exp or log, relative to its terms
_FACTOR_ERROR = 3 * 2.0**-24  # between the ways to multiply by scale × log2(e) in float32
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23}
_EXPONENT_BITS = 0x7FF << 52  # of a float64
Narrow = Callable[[Floats], Floats]


class Logits(NamedTuple):
    values: Floats  # [n, m]
    doubt: Floats | None = None  # [n, m]; None where it is 0 throughout


def form_logits(
    q: Floats, k: Floats, scale: float, style: Style, precision: Precision, k_doubt: Floats | None
) -> Logits:
    """q: [n, D]; k and k_doubt: [m, D]."""
    xp, narrow = namespace(q), _narrowing(style, precision)
    unit = math.log2(math.e) if style.in_base_2 else 1.0
    factor = scale * unit
    if style.narrows == "scale":
        factor = narrow(np.array([factor])).item()
    elif style.narrows == "divisor":
        factor = 1 / narrow(np.array([1 / factor])).item()
    of_q, of_k = {
        "": (1.0, 1.0),
        "q": (factor, 1.0),
        "k": (1.0, factor),
        "qk": (math.copysign(abs(factor) ** 0.5, factor), abs(factor) ** 0.5),
    }[style.scaled]
    q, q_doubt = _operand(q, of_q, narrow, style)
    k, k_doubt = _operand(k, of_k, narrow, style, k_doubt)
    logits = _rounded_terms(q, k, narrow) if style.rounds_terms else q @ transposed(k)

    doubts = []
    if q_doubt is not None:
        doubts.append(q_doubt**2 @ transposed(k**2))
    if k_doubt is not None:
        doubts.append(q**2 @ transposed(k_doubt**2))
    doubt = xp.sqrt(sum(doubts)) if doubts else None
    left = (1.0 if style.scaled else factor) / unit
    if not (style.rounds_product or style.rounds_logits):
        logits *= left
        return Logits(logits, None if doubt is None else doubt * abs(left))

    def finished(products: Floats, error: float) -> Floats:
        products = narrow(products) if style.rounds_product else products
        scaled = left * (products + (0.0 if _is_exact(left) else error) * abs(products))
        return narrow(scaled) if style.rounds_logits else scaled

    reach = FLOAT32_ERROR * xp.sqrt(row_dots(q, q)[..., None] * row_dots(k, k)[..., None, :])
    reach += 5 * running_sum_error(q.shape[-1]) * abs(logits)
    reach += 0.0 if doubt is None else 2 * doubt
    low, high = finished(logits - reach, -_FACTOR_ERROR), finished(logits + reach, _FACTOR_ERROR)
    return Logits((low + high) / 2, abs(high - low) / 2)


def running_sum_error(terms: int) -> float:
    """Relative to the sum: after one large term, each addition is rounded at the sum's own size."""
    return 2.0**-23 * math.sqrt(terms / 12)


def _operand(
    values: Floats, factor: float, narrow: Narrow, style: Style, doubt: Floats | None = None
) -> tuple[Floats, Floats | None]:
    """Times the factor and rounded, with its doubt."""
    if factor == 1 and not style.tf32:
        return values, doubt
    values = values * factor
    # Exact products round alike everywhere, but tensor cores differ on a tie.
    is_sure = _is_exact(factor, bits=1 if style.tf32 else 13) and style.tf32 != "nearest"
    error = 0.0 if is_sure else _FACTOR_ERROR
    low, high = narrow(values * (1 - error)), narrow(values * (1 + error))
    steps = abs(high - low) / 2 + (0.0 if doubt is None else abs(factor) * doubt)
    return (low + high) / 2, steps if steps.any() else None


def _is_exact(factor: float, bits: int = 13) -> bool:
    """Whether float32 holds its product with any half-precision value."""
    return math.ldexp(math.frexp(factor)[0], bits).is_integer()


def _rounded_terms(q: Floats, k: Floats, narrow: Narrow) -> Floats:
    total = narrow(q[..., :1] * k[..., None, :, 0])
    for channel in range(1, q.shape[-1]):
        total += narrow(q[..., channel, None] * k[..., None, :, channel])
    return total


def _narrowing(style: Style, precision: Precision) -> Narrow:
    def to_tf32(values: Floats) -> Floats:
        xp = namespace(values)
        bits = cast(values, "float32").view(xp.int32) + 0x1000 * (style.tf32 == "nearest")
        return cast((bits & -0x2000).view(xp.float32), "float64")

    def to_dtype(values: Floats) -> Floats:
        return _digits_of(precision, _digits_of(PRECISIONS["float32"], cast(values, "float64")))

    return to_tf32 if style.tf32 else to_dtype


def _digits_of(precision: Precision, values: Floats) -> Floats:
    """Rounded, ties to even. No style may overflow, so past the range only the digits are kept."""
    xp = namespace(values)
    # A float64 sum drops the bits that the format lacks, if the other term is as much larger.
    larger = (values.view(xp.int64) & _EXPONENT_BITS).view(xp.float64)
    xp.clip(larger, precision.smallest, 2.0**900, out=larger)  # subnormals have one spacing
    larger *= 1.5 * 2.0 ** (52 - _FRACTION_BITS[precision.name])
    rounded: Floats = values + larger
    rounded -= larger
    return rounded
