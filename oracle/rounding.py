"""The rounding error that a right kernel may make on one tile.

The model kernel accumulates in float32 and may round any matrix-product operand to the case's
dtype: q or k times the scale, the logits, p, dp, ds and out. docs/pass-rule.md explains each term.
n counts rows and m counts keys, as in `attention`.
"""

from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.attention import Backward, Forward, Operands
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.precision import TF32, Precision

FLOAT32_ERROR = 4 * 2.0**-23  # of a float32 dot product, exp or log, relative to its terms
DRIFT_WEIGHT = 0.5  # of the error that results if every term of a sum errs the same way
_CURVATURE = 3.0  # deviations of a logit at which exp() is linearised
_EXPONENT_LIMIT = 100.0


class KeyShare(NamedTuple):
    """One tile's part in the error of dk or dv, each [m, channels]. Both add up over tiles."""

    variance: Floats
    drift: Floats


class TileErrors:
    """Variances of out [n, Dv] and lse [n]; `backward` gives those of the gradients."""

    def __init__(
        self, x: Operands, y: Forward, precision: Precision, key_multiplicity: Floats
    ) -> None:
        self._x, self._y = x, y
        self._u, self._tiny = precision.roundoff, precision.underflow
        self._cuts_inputs = precision is TF32  # the other formats hold dO and v exactly
        # An error cannot be shared by more keys than the row sees.
        self._shared = np.minimum(key_multiplicity, np.count_nonzero(x.copies, axis=1)[:, None])
        self._accumulation = _accumulation_error(x)
        self._logit_variance = _logit_variance(x, y, precision, self._accumulation)

        # Two errors in p: its own rounding, and the one it inherits from its logit.
        self._p_rounding = self._rounding(y.p, self._tiny)
        self._p_inherited = np.minimum(y.p * _through_exp(self._logit_variance), 1.0)
        self.out = self._find_out_variance()
        self.lse = self._find_lse_variance()

    def _rounding(self, values: Floats, underflow: float) -> Floats:
        """Relative rounding, or underflow, which loses no more than the value itself.

        A typical rounding errs by under half its bound, and a flush to zero by all of it. The
        factor 2 gives both the same margin.
        """
        size = np.abs(values)
        error: Floats = np.maximum(self._u * size, 2 * np.minimum(size, underflow))
        return error

    def _find_out_variance(self) -> Floats:
        v, out = self._x.v, self._y.out
        # An inherited error moves the denominator too, so it acts on v - out.
        inherited = self._shared * self._p_inherited**2
        both = inherited + self._shared * self._p_rounding**2
        variance = both @ v**2 - 2 * out * (inherited @ v) + out**2 * inherited.sum(1)[:, None]
        drift = DRIFT_WEIGHT * (self._p_rounding @ v)
        total: Floats = np.maximum(variance, 0.0) + drift**2 + (self._u * out) ** 2 + self._tiny**2
        return total

    def _find_lse_variance(self) -> Floats:
        x, y, u = self._x, self._y, self._u
        each_key = _row_dot(self._shared, self._p_inherited**2 + self._p_rounding**2)
        # All keys of a row meet the same rounded q, so its error passes through their mean.
        shared_q = _norms(((u * x.scale * x.q) ** 2 + self._tiny**2) ** 0.5 * (y.p @ x.k)) ** 2
        shared_factor = (u * _row_dot(y.p, y.logits)) ** 2 + _row_dot(y.p, self._accumulation) ** 2
        # Weights just below 1 all round the same way.
        near_ties = (u * _row_dot(y.p, (y.gap < 0) & (y.gap > -4 * u))) ** 2
        float32 = FLOAT32_ERROR**2 * (1 + y.lse**2)
        variance: Floats = each_key + shared_q + shared_factor + near_ties + float32
        return variance

    def backward(self, z: Backward, row_multiplicity: Floats) -> tuple[Floats, KeyShare, KeyShare]:
        """The variance of dq [n, D], and the shares of dk and dv. row_multiplicity: [n, m]."""
        x, y, u = self._x, self._y, self._u
        # The backward recomputes p from logits and a stored LSE, and need not normalise it.
        relative = _through_exp(self._logit_variance + self.lse[:, None])
        p_variance = self._p_rounding**2 + (relative * y.p) ** 2
        dp_variance = (u * z.dp) ** 2 + self._tiny**2
        dp_variance += np.outer(FLOAT32_ERROR * _norms(z.grad_out), _norms(x.v)) ** 2
        if self._cuts_inputs:
            dp_variance += (u * z.grad_out) ** 2 @ (x.v**2).T
        # Kernels round ds before or after they scale it.
        ds_rounding = self._rounding(z.ds, self._tiny / min(1.0, abs(x.scale)))
        ds_variance = ds_rounding**2 + p_variance * (z.dp - z.delta[:, None]) ** 2
        ds_variance += y.p**2 * dp_variance
        ds_drift = DRIFT_WEIGHT * x.scale * np.copysign(np.sqrt(ds_variance), z.ds)
        delta_variance = self._find_delta_variance(z, dp_variance)[:, None]

        dq = x.scale**2 * ((self._shared * ds_variance) @ x.k**2)
        dq += x.scale**2 * delta_variance * (y.p @ x.k) ** 2
        dq += (ds_drift @ x.k) ** 2 + (u * z.dq) ** 2 + (self._tiny * max(1.0, abs(x.scale))) ** 2

        dk = (row_multiplicity * (ds_variance + y.p**2 * delta_variance)).T @ (x.scale * x.q) ** 2
        subnormal_q = self._tiny**2 * (row_multiplicity * z.ds**2).sum(axis=0)
        dk += subnormal_q[:, None]
        # Each query head's share of dv may be rounded before the group is summed.
        dv = (row_multiplicity * (p_variance + (u * y.p) ** 2)).T @ z.grad_out**2
        dv_drift = DRIFT_WEIGHT * (np.sqrt(p_variance).T @ z.grad_out)
        return dq, KeyShare(dk, ds_drift.T @ x.q), KeyShare(dv, dv_drift)

    def _find_delta_variance(self, z: Backward, dp_variance: Floats) -> Floats:
        """Delta comes from the kernel's own rounded out, or from its own p and dp."""
        y, u = self._y, self._u
        through_p = (self._p_rounding * z.dp) ** 2
        through_p += (self._p_inherited * (z.dp - z.delta[:, None])) ** 2
        each_key = _row_dot(self._shared, through_p + y.p**2 * dp_variance)
        each_channel = _row_dot(z.grad_out**2, (u * y.out) ** 2 + self._tiny**2)
        variance: Floats = each_key + each_channel + (u * z.delta) ** 2 + self._tiny**2
        return variance


def weight_deviations(x: Operands, y: Forward, precision: Precision) -> Floats:
    """Of each normalised weight p [n, m], as a result of its own."""
    variance = _logit_variance(x, y, precision, _accumulation_error(x))
    # At worst all logits of a row err the same way, and the LSE with them.
    of_lse = _row_dot(y.p, np.sqrt(variance)) ** 2 + FLOAT32_ERROR**2 * (1 + y.lse**2)
    inherited = np.minimum(y.p * _through_exp(variance + of_lse[:, None]), 1.0)
    # The weight is rounded, and so may be those that its denominator sums.
    rounded = 2 * (precision.roundoff * y.p) ** 2 + precision.underflow**2
    deviations: Floats = np.sqrt(inherited**2 + rounded) * (x.copies > 0)
    return deviations


def _accumulation_error(x: Operands) -> Floats:
    return np.outer(FLOAT32_ERROR * abs(x.scale) * _norms(x.q), _norms(x.k))


def _logit_variance(x: Operands, y: Forward, precision: Precision, accumulation: Floats) -> Floats:
    u = precision.roundoff
    operands = (u * x.scale * x.q) ** 2 @ (x.k**2).T
    subnormal = precision.underflow**2 * (_norms(x.q)[:, None] ** 2 + _norms(x.k) ** 2)
    whole = (u * y.logits) ** 2
    variance: Floats = operands + subnormal + whole + accumulation**2 + FLOAT32_ERROR**2
    return variance


def accumulation_growth(terms: "np.typing.ArrayLike", precision: Precision) -> Floats:
    """The factor by which a float32 running sum raises a variance. Only float32 cases notice it."""
    growth: Floats = 1 + np.asarray(terms) * (2.0**-24 / precision.roundoff) ** 2
    return growth


def _through_exp(variance: Floats) -> Floats:
    """The relative deviation of exp(x) given the variance of x: its root, while that is small."""
    return np.expm1(np.minimum(_CURVATURE * np.sqrt(variance), _EXPONENT_LIMIT)) / _CURVATURE


def _norms(rows: Floats) -> Floats:
    return np.sqrt(_row_dot(rows, rows))


def _row_dot(left: Floats, right: "np.typing.ArrayLike") -> Floats:
    products: Floats = np.einsum("ij,ij->i", left, np.asarray(right))
    return products
