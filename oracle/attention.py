"""Softmax attention and its gradients on one tile, in float64.

Rows are (token, query head) pairs, and every row sees a key. n counts rows and m counts keys.
"""

from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats


class Operands(NamedTuple):
    q: Floats  # [n, D]
    k: Floats  # [m, D]
    v: Floats  # [m, Dv]
    copies: Floats  # [n, m], 0 where the key is not visible
    scale: float


class Forward(NamedTuple):
    logits: Floats  # [n, m], unmasked
    gap: Floats  # [n, m], a logit less its row's largest; -inf where not visible
    p: Floats  # [n, m]
    lse: Floats  # [n]
    out: Floats  # [n, Dv]


class Backward(NamedTuple):
    grad_out: Floats  # [n, Dv]
    dp: Floats  # [n, m]
    delta: Floats  # [n]
    ds: Floats  # [n, m]
    dq: Floats  # [n, D]
    dk: Floats  # [m, D], these rows' share
    dv: Floats  # [m, Dv], these rows' share


def forward(x: Operands) -> Forward:
    logits = x.scale * (x.q @ x.k.T)
    masked = np.where(x.copies > 0, logits, -np.inf)
    largest = masked.max(axis=1, keepdims=True)
    gap = masked - largest
    weights = x.copies * np.exp(gap)
    total = weights.sum(axis=1, keepdims=True)
    p = weights / total
    return Forward(logits, gap, p, lse=(largest + np.log(total))[:, 0], out=p @ x.v)


def scale_slope(x: Operands, y: Forward) -> Floats:
    """The derivative of out [n, Dv] by the logarithm of the scale."""
    mean = (y.p * y.logits).sum(axis=1, keepdims=True)
    slope: Floats = (y.p * (y.logits - mean)) @ x.v
    return slope


def backward(x: Operands, y: Forward, grad_out: Floats) -> Backward:
    # out = p v gives dp = dO vᵀ. The softmax has dp_j/ds_l = p_j ([j = l] - p_l), and so
    # ds_l = p_l (dp_l - Σ_j p_j dp_j). That sum is delta, which equals dO · out.
    dp = grad_out @ x.v.T
    delta = (grad_out * y.out).sum(axis=1)
    ds = y.p * (dp - delta[:, None])
    dq, dk, dv = x.scale * (ds @ x.k), x.scale * (ds.T @ x.q), y.p.T @ grad_out
    return Backward(grad_out, dp, delta, ds, dq, dk, dv)
