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
    copies: Floats  # [tokens, m], for all of a token's rows; 0 where the key is not visible
    scale: float
    sinks: Floats | None = None  # [n], logits that have no value


class Forward(NamedTuple):
    logits: Floats  # [n, m], unmasked
    gap: Floats  # [n, m], a logit less its row's largest; 0 where not visible
    p: Floats  # [n, m]
    lse: Floats  # [n]
    out: Floats  # [n, Dv]
    sink_p: Floats | None = None  # [n]


class Backward(NamedTuple):
    grad_out: Floats  # [n, Dv]
    dp: Floats  # [n, m]
    delta: Floats  # [n]
    excess: Floats  # [n, m], dp less delta
    ds: Floats  # [n, m]
    dq: Floats  # [n, D]


def forward(x: Operands) -> Forward:
    logits = x.q @ x.k.T
    logits *= x.scale
    copies = x.copies[:, None]
    by_token = logits.reshape(len(copies), -1, len(x.k))
    gap = by_token + np.where(copies > 0, 0.0, -np.inf)
    largest = gap.max(axis=2, keepdims=True)
    np.subtract(by_token, largest, out=gap)
    gap *= np.minimum(copies, 1.0)  # exp() is several times slower at -inf
    p = np.exp(gap)
    p *= copies
    total = p.sum(axis=2, keepdims=True)
    p /= total
    gap, p = gap.reshape(logits.shape), p.reshape(logits.shape)
    lse, sink_p = (largest + np.log(total)).ravel(), None
    if x.sinks is not None:
        of_keys, lse = lse, np.logaddexp(lse, x.sinks)
        p *= np.exp(of_keys - lse)[:, None]
        sink_p = np.exp(x.sinks - lse)
    return Forward(logits, gap, p, lse, p @ x.v, sink_p)


def backward(x: Operands, y: Forward, grad_out: Floats) -> Backward:
    # out = p v gives dp = dO vᵀ. The softmax has dp_j/ds_l = p_j ([j = l] - p_l), and so
    # ds_l = p_l (dp_l - Σ_j p_j dp_j). That sum is delta, which equals dO · out.
    dp = grad_out @ x.v.T
    delta = (grad_out * y.out).sum(axis=1)
    excess = dp - delta[:, None]
    ds = y.p * excess
    dq = ds @ x.k
    dq *= x.scale
    return Backward(grad_out, dp, delta, excess, ds, dq)


def key_gradients(x: Operands, y: Forward, z: Backward) -> tuple[Floats, Floats]:
    """These rows' shares of dk [m, D] and dv [m, Dv]."""
    return z.ds.T @ (x.scale * x.q), y.p.T @ z.grad_out
