"""The rounding error that a right kernel may make on one tile.

The model kernel forms its logits in one style, accumulates in float32, and may round p, dp, ds and
out to the case's dtype. docs/pass-rule.md explains each term.
n counts rows and m counts keys, as in `attention`.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparsecheck.oracle.attention import Backward, Forward, Operands
from sparsecheck.oracle.logits import FLOAT32_ERROR, running_sum_error
from sparsecheck.oracle.scores import Scored
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.portable import cast, namespace, row_dots, row_sums, transposed
from sparsecheck.spec.precision import Precision

DRIFT_WEIGHT = 0.5  # of the error that results if every term of a sum errs the same way
_CURVATURE = 3.0  # deviations of a logit at which exp() is linearised
_EXPONENT_LIMIT = 100.0
_UPSETS = (_EXPONENT_LIMIT / _CURVATURE) ** 2  # a logit's variance, from which exp() is cut off
_SMALL = 0.02**2  # and up to which three terms of its series give four digits
_SCALE_ERROR = 0.5  # in roundoffs: a rounded scale hardly shows in out, so its style may be missed
_CANCELS = 200.0  # a logit's deviation, in roundoffs, from which float32 loses out's variance
_LEAST_SHARE = 2.0**-126  # of the keys beside a sink; below it, a sum about their maximum overflows
_Arrays = TypeVar("_Arrays", Operands, Forward, Backward, Scored)


class Sharing(NamedTuple):
    """How many terms of a sum share an error. Both broadcast to [n, m]."""

    multiplicity: Floats
    terms: Floats  # that the sum has, and so the most that can

    def factors(self, dtype: str) -> Floats:
        multiplicity, terms = cast(self.multiplicity, dtype), cast(self.terms, dtype)
        if multiplicity.max() <= terms.min():
            return multiplicity
        capped: Floats = namespace(terms).minimum(multiplicity, terms)
        return capped


class KeyShare(NamedTuple):
    """One tile's part in the error of dk or dv. Each adds up over tiles."""

    variance: Floats  # [m, channels]
    drift: Floats  # [m, channels]
    underflows: Floats  # [m, 1], more variance, in squares of the format's underflow


class GradientErrors(NamedTuple):
    dq: Floats  # [n, D], a variance
    dk: KeyShare
    dv: KeyShare
    dsinks: Floats | None  # [n], the variance of each row's term
    dbias: Floats | None  # [n, m], a variance


class Errors(NamedTuple):
    """Variances, without the underflow of a stored result."""

    out: Floats  # [n, Dv]
    lse: Floats  # [n]
    scale_slope: Floats  # [n, Dv], the derivative of out by the logarithm of the scale
    backward: GradientErrors | None = None


def tile_errors(
    x: Operands,
    y: Forward,
    among_keys: Sharing,
    backward: tuple[Backward, Sharing] | None,
    *,
    is_rough: bool,
) -> Errors:
    """A tolerance needs few digits. If rough, float32 serves unless numpy says it is too narrow."""

    def worked_out_in(dtype: str) -> Errors:
        model = _Model(_cast(x, dtype), _cast(y, dtype), among_keys.factors(dtype))
        errors = model.out_variance(), model.lse, model.scale_slope()
        if backward is None:
            return Errors(*errors)
        z, among_rows = backward
        return Errors(*errors, model.backward(_cast(z, dtype), among_rows.factors(dtype)))

    if is_rough:
        with suppress(FloatingPointError), np.errstate(under="raise", over="raise"):
            return worked_out_in("float32")
    return worked_out_in("float64")


def _cast(arrays: _Arrays, dtype: str) -> _Arrays:
    def each(field: Any) -> Any:
        if isinstance(field, Scored):
            return _cast(field, dtype)
        return cast(field, dtype) if isinstance(field, np.ndarray) else field

    return type(arrays)(*map(each, arrays))


class _Model:
    """Works in the dtype of its arrays. Names such as `_p2` stand for squares."""

    def __init__(self, x: Operands, y: Forward, shared: Floats) -> None:
        precision, xp = x.precision, namespace(y.p)
        self._xp, self._x, self._y, self._shared, self._precision = xp, x, y, shared, precision
        self._u, self._tiny = precision.roundoff, _underflow_in(y.p, precision)
        self._p2, self._k2, self._v2 = y.p**2, x.k**2, x.v**2
        self._scaled_q2, self._rounded_out2 = (x.scale * x.q) ** 2, (self._u * y.out) ** 2
        self._response = y.chained(y.logits)  # to the logarithm of the scale
        self._sloped_p = abs(y.chained(y.p)) if y.scored else y.p
        self._mean_k2, self._mean_logit = (y.chained(y.p) @ x.k) ** 2, row_dots(y.p, self._response)
        self._k_norm2 = row_sums(self._k2)
        self._logit_variance = self._plain_variance = _logit_variance(x, y, self._k2, self._k_norm2)
        if y.scored:
            self._logit_variance = y.chained(y.chained(self._plain_variance)) + y.scored.variance
        if _is_rough(y.p) and self._logit_variance.max() > (_CANCELS * self._u) ** 2:
            raise FloatingPointError

        # Two errors in p: its own rounding, and the one it inherits from its logit.
        if x.v_scale is None:
            self._p_rounding = _rounding(y.p, self._u, self._tiny)
        else:  # V is rounded too, or its scale joins p, which then underflows sooner
            self._p_rounding = _rounding(y.p, 2**0.5 * self._u, self._tiny / min(1.0, x.v_scale))
        self._p_rounding2 = self._p_rounding**2
        self._rounded = shared * self._p_rounding2
        self._logit_variance += _of_a_rounded_scale(x, self._response, self._mean_logit)
        self._inherited = _inherited_variance(y.p, self._logit_variance)
        if (most := self._logit_variance.max()) > _UPSETS:
            upset = _of_an_upset(x, y, self._logit_variance)
            xp.maximum(self._inherited, upset, out=self._inherited)
        if most > _SMALL:
            xp.clip(self._inherited, 0.0, 1.0, out=self._inherited)
        self._inherited *= shared
        self._both = self._inherited + self._rounded
        self.lse = self._lse_variance()

    def out_variance(self) -> Floats:
        v, out = self._x.v, self._y.out
        # An inherited error moves the denominator too, so it acts on v - out.
        variance = out * row_sums(self._inherited)[..., None]
        variance -= 2 * (self._inherited @ v)
        variance *= out
        variance += self._both @ self._v2
        self._xp.clip(variance, 0.0, math.inf, out=variance)
        variance += (DRIFT_WEIGHT * (self._p_rounding @ v)) ** 2
        variance += self._rounded_out2
        variance += self._of_merged_splits()[..., None] * out**2
        if self._y.sink_p is not None:  # it has the float32 error of any exponent
            of_sink = FLOAT32_ERROR * (1 + abs(self._y.lse)) * self._y.sink_p
            variance += (of_sink[..., None] * out) ** 2
        return variance

    def _of_merged_splits(self) -> Floats:
        """[n]. Their weights miss 1 by the rounding of the LSE, if a second split has any."""
        xp, variance = self._xp, (2.0**-24 * self._y.lse) ** 2
        if (matters := variance > (self._u / 16) ** 2).any():
            places = xp.ones_like(self._y.p[..., :1, :]).cumsum(-1) - 1
            is_lesser = places != self._y.p.argmax(-1)[..., None]
            of_the_rest = row_sums((self._p2 + self._inherited) * is_lesser)
            variance = xp.where(matters, xp.minimum(variance, of_the_rest), variance)
        return variance

    def scale_slope(self) -> Floats:
        weights = self._response - self._mean_logit[..., None]
        weights *= self._y.p
        slope: Floats = weights @ self._x.v
        return slope

    def _lse_variance(self) -> Floats:
        xp, y, u = self._xp, self._y, self._u
        mean_size = (self._sloped_p @ xp.sqrt(self._k_norm2)[..., None])[..., 0]
        mean_size *= xp.sqrt(row_sums(self._scaled_q2))
        shared = (FLOAT32_ERROR * mean_size) ** 2
        if y.doubt is not None:  # a doubtful q moves all logits of its row
            shared += row_dots(self._sloped_p, y.doubt) ** 2
        if y.scored:  # so does an error that depends on the position, or on a saturated cap
            shared += row_sums(y.p * xp.sqrt(y.scored.variance)) ** 2
        if _is_noisy(self._x):
            # All keys of a row meet the same rounded q, so its error passes through their mean.
            shared += u**2 * row_dots(self._scaled_q2, self._mean_k2) + (u * self._mean_logit) ** 2
            shared += self._tiny**2 * row_sums(self._mean_k2)
        # Weights just below 1 all round the same way.
        is_near = (y.gap < 0) & (y.gap > -4 * u)
        near_ties = (u * row_sums(y.p * is_near)) ** 2
        float32 = FLOAT32_ERROR**2 * (1 + y.lse**2)
        if y.sink_p is not None:  # L may be the keys' maximum plus a logarithm as large as the gap
            float32 += (FLOAT32_ERROR * xp.log(row_sums(y.p).clip(_LEAST_SHARE))) ** 2
        variance: Floats = row_sums(self._both) + shared + near_ties + float32
        return variance

    def backward(self, z: Backward, row_shared: Floats) -> GradientErrors:
        xp, x, u = self._xp, self._x, self._u
        dp2, excess2, grad_out2 = z.dp**2, z.excess**2, z.grad_out**2
        # The backward recomputes p from logits and a stored LSE, and need not normalise it.
        p_variance = _inherited_variance(self._y.p, self._logit_variance + self.lse[..., None])
        p_variance += self._p_rounding2
        through_dp = self._dp_variance(dp2, grad_out2)
        through_dp *= self._p2
        # Kernels round ds before or after they scale it.
        ds_variance = _rounding(abs(z.ds), u, self._tiny / min(1.0, abs(x.scale))) ** 2
        ds_variance += p_variance * excess2
        ds_variance += through_dp

        # Delta comes from the kernel's own rounded out, or from its own p and dp.
        each_key = row_dots(self._rounded, dp2) + row_dots(self._inherited, excess2)
        each_key += row_sums(self._shared * through_dp)
        each_channel = row_dots(grad_out2, self._rounded_out2 + self._tiny**2)
        delta_variance = (each_key + each_channel + (u * z.delta) ** 2 + self._tiny**2)[..., None]

        dbias, ds, p2 = None, self._y.chained(z.ds), self._p2
        if scored := self._y.scored:
            dbias = ds_variance + p2 * delta_variance
            if x.sinks is not None:  # where they join afterwards, autograd rounds dO × their share
                dbias += p2 * ((u**2 * grad_out2) @ transposed(self._v2))
            of_slope = scored.slope_variance + scored.curvature**2 * self._plain_variance
            ds_variance = ds_variance * scored.slope**2 + z.ds**2 * of_slope.clip(0.0, 1.0)
            ds_variance += _rounding(abs(ds), u, self._tiny / min(1.0, abs(x.scale))) ** 2
            p2 = self._sloped_p**2
        ds_drift = xp.copysign(xp.sqrt(ds_variance), ds)

        dq = (self._shared * ds_variance) @ self._k2
        dq += delta_variance * self._mean_k2
        dq += (DRIFT_WEIGHT * (ds_drift @ x.k)) ** 2
        dq *= x.scale**2
        dq += (u * z.dq) ** 2

        ds_variance += p2 * delta_variance
        ds_variance *= row_shared
        dk = KeyShare(
            variance=transposed(ds_variance) @ self._scaled_q2,
            drift=transposed(ds_drift) @ (DRIFT_WEIGHT * x.scale * x.q),
            # q times the scale may be subnormal.
            underflows=_over_rows(ds**2, row_shared),
        )

        dv_drift = transposed(xp.sqrt(p_variance)) @ (DRIFT_WEIGHT * z.grad_out)
        # Each query head's share of dv may be rounded before the group is summed.
        p_variance += u**2 * self._p2
        p_variance *= row_shared
        underflows = xp.zeros_like(dk.underflows)
        if self._precision.rounds_operands:
            underflows += _over_rows(self._p2, row_shared)
        dv = KeyShare(transposed(p_variance) @ grad_out2, dv_drift, underflows)
        return GradientErrors(dq, dk, dv, self._sink_variance(z, delta_variance, row_shared), dbias)

    def _sink_variance(self, z: Backward, of_delta: Floats, row_shared: Floats) -> Floats | None:
        """A row's term is its sink's weight, made from the stored LSE, times delta."""
        if (p := self._y.sink_p) is None:
            return None
        of_p = _inherited_variance(p, self.lse + FLOAT32_ERROR**2 * self._y.lse**2)
        of_p += _rounding(p, self._u, self._tiny) ** 2
        variance: Floats = of_p * z.delta**2 + p**2 * of_delta[..., 0]
        variance *= self._xp.max(row_shared * _is_visible(self._x), axis=-1)
        return variance

    def _dp_variance(self, dp2: Floats, grad_out2: Floats) -> Floats:
        accumulation = FLOAT32_ERROR**2 * row_sums(grad_out2)
        variance = _outer_plus(accumulation, row_sums(self._v2), self._tiny**2)
        variance += self._u**2 * dp2
        if self._precision.rounds_operands:  # otherwise dO and v are held exactly
            variance += (self._u**2 * grad_out2 + self._tiny**2) @ transposed(self._v2)
        return variance


def weight_deviations(x: Operands, y: Forward) -> Floats:
    """Of each normalised weight p [n, m], as a result of its own."""
    precision, variance = x.precision, _logit_variance(x, y, x.k**2, row_dots(x.k, x.k))
    variance += _of_a_rounded_scale(x, y.logits, row_dots(y.p, y.logits))
    # At worst all logits of a row err the same way, and the LSE with them.
    of_lse = row_dots(y.p, np.sqrt(variance)) ** 2 + FLOAT32_ERROR**2 * (1 + y.lse**2)
    variance += of_lse[..., None]
    variance = _inherited_variance(y.p, variance).clip(0.0, 1.0)
    # The weight is rounded, and so may be those that its denominator sums.
    variance += 2 * precision.roundoff**2 * y.p**2 + precision.underflow**2
    return np.sqrt(variance) * _is_visible(x)


def accumulation_growth(terms: Floats, precision: Precision) -> Floats:
    """The factor by which a float32 running sum raises a variance. Only float32 cases notice it."""
    growth: Floats = 1 + terms * (2.0**-24 / precision.roundoff) ** 2
    return growth


def sigmas_of(variance: Floats, underflow: float, growth: Floats | Flags) -> Floats:
    """In float64, which holds the square of any underflow. It uses the variance up."""
    total = cast(variance, "float64")
    total += underflow**2
    total *= growth
    namespace(total).sqrt(total, out=total)
    return total


def _underflow_in(array: Floats, precision: Precision) -> float:
    """0 if its square is out of range. Beside any term that is in range, it is then negligible."""
    least = 2.0**-126 if _is_rough(array) else 0.0
    return precision.underflow if precision.underflow**2 >= least else 0.0


def _is_rough(array: Floats) -> bool:
    return array.itemsize == 4


def _is_noisy(x: Operands) -> bool:
    """Whether the operands' rounding is left to chance. In float32 no style is told apart."""
    return x.style is None or x.precision.roundoff <= FLOAT32_ERROR


def _logit_variance(x: Operands, y: Forward, k2: Floats, k_norm2: Floats) -> Floats:
    u, tiny = x.precision.roundoff, _underflow_in(x.q, x.precision)
    q2 = x.q**2
    q_norm2 = row_sums(q2)
    accumulation = (FLOAT32_ERROR * x.scale) ** 2 * q_norm2  # it errs by |q| |k|
    variance = _outer_plus(accumulation, k_norm2, FLOAT32_ERROR**2)
    variance += (running_sum_error(x.q.shape[-1]) * y.logits) ** 2
    if y.doubt is not None:
        # If the largest logit falls by a step, all others gain as much.
        variance += y.doubt**2 + row_dots(y.p, y.doubt**2)[..., None]
    if x.v_scale is not None and x.k_doubt is not None:  # a rounded scale moves a key's whole logit
        variance += (_SCALE_ERROR * u * y.logits) ** 2
    if _is_noisy(x):
        # A subnormal operand errs by the norm of the other.
        variance += ((u * x.scale) ** 2 * q2 + tiny**2) @ transposed(k2) + (u * y.logits) ** 2
        variance += (tiny**2 * q_norm2)[..., None]
    return variance


def _of_a_rounded_scale(x: Operands, logits: Floats, mean_logit: Floats) -> Floats:
    """It moves a weight only by how far its logit lies from the row's mean."""
    deviation: Floats = logits - mean_logit[..., None]
    deviation *= _SCALE_ERROR * x.precision.roundoff
    deviation *= deviation
    return deviation


def _inherited_variance(p: Floats, of_logit: Floats) -> Floats:
    """The variance of p = exp(x) given that of x: p² times as much, while that is small."""
    xp = namespace(p)
    deviation: Floats = xp.sqrt(of_logit)
    if _is_rough(p) and of_logit.max() < _SMALL:  # expm1 is as slow as twenty products
        deviation *= of_logit * (_CURVATURE**2 / 6) + deviation * (_CURVATURE / 2) + 1
    else:
        deviation *= _CURVATURE
        xp.expm1(xp.clip(deviation, 0.0, _EXPONENT_LIMIT, out=deviation), out=deviation)
        deviation *= 1 / _CURVATURE
    deviation *= p
    deviation *= deviation
    return deviation


def _of_an_upset(x: Operands, y: Forward, of_logit: Floats) -> Floats:
    """As `_inherited_variance`, for logits so uncertain that a key whose p underflows may win."""
    xp = namespace(of_logit)
    reached = xp.exp((y.gap + _CURVATURE * xp.sqrt(of_logit)).clip(-math.inf, 1.0)) / _CURVATURE
    is_open = _is_visible(x) & (y.gap < -_EXPONENT_LIMIT / 2) & (of_logit > _UPSETS)
    variance: Floats = reached**2 * is_open
    return variance


def _is_visible(x: Operands) -> Flags:
    """[n, m]"""
    members = x.q.shape[-2] // x.copies.shape[-2]
    flags: Flags = namespace(x.q).repeat(x.copies > 0, members, axis=-2)
    return flags


def _rounding(sizes: Floats, roundoff: float, underflow: float) -> Floats:
    """Relative rounding, or underflow, which loses no more than the value itself.

    A typical rounding errs by under half its bound, and a flush to zero by all of it. The
    factor 2 gives both the same margin.
    """
    error = roundoff * sizes
    if underflow:
        lost = sizes.clip(0.0, underflow)
        lost *= 2
        namespace(error).maximum(error, lost, out=error)
    return error


def _outer_plus(left: Floats, right: Floats, constant: float) -> Floats:
    """left [n] × right [m] + constant. One matrix product is faster than two broadcasts."""
    xp = namespace(left)
    left, right = left[..., None], right[..., None, :]
    columns = xp.concatenate([left, xp.full_like(left, constant)], axis=-1)
    total: Floats = columns @ xp.concatenate([right, xp.ones_like(right)], axis=-2)
    return total


def _over_rows(terms: Floats, factors: Floats) -> Floats:
    """[m, 1], the sum of terms [n, m] times factors that broadcast to them."""
    if factors.shape[-1] == 1:
        return transposed(terms) @ factors
    return row_sums(transposed(terms * factors))[..., None]
