"""Softmax attention and its gradients on one tile, in float64.

Rows are (token, query head) pairs, and every row sees a key. n counts rows and m counts keys.
Every array may have a leading axis of tiles, and may lie on a GPU.
"""

import math
from typing import NamedTuple

from sparsecheck.oracle.logits import form_logits
from sparsecheck.oracle.scores import Scored, TileScores
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.portable import namespace, row_dots, row_sums, transposed
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.styles import Style


class Operands(NamedTuple):
    q: Floats  # [n, D]
    k: Floats  # [m, D]
    v: Floats  # [m, Dv]
    copies: Floats  # [tokens, m], for all of a token's rows; 0 where the key is not visible
    scale: float
    precision: Precision
    style: Style | None  # None is any, and so the exact logits
    sinks: Floats | None = None  # [n], logits that have no value
    k_doubt: Floats | None = None  # [m, D], of keys that the kernel has worked out itself
    scores: TileScores | None = None
    v_scale: float | None = None  # the least, where V is widened from fp8 and so rounded


class Forward(NamedTuple):
    logits: Floats  # [n, m], unmasked, and before any score
    gap: Floats  # [n, m], a logit less its row's largest; 0 where not visible
    p: Floats  # [n, m]
    lse: Floats  # [n]
    out: Floats  # [n, Dv]
    sink_p: Floats | None  # [n]
    doubt: Floats | None  # [n, m], of the logits
    scored: Scored | None

    def chained(self, by_score: Floats) -> Floats:
        """[n, m] times the scores' slope."""
        return by_score if self.scored is None else by_score * self.scored.slope


class Backward(NamedTuple):
    grad_out: Floats  # [n, Dv]
    dp: Floats  # [n, m]
    delta: Floats  # [n]
    excess: Floats  # [n, m], dp less delta
    ds: Floats  # [n, m], by the logits as the scores leave them, and so by a bias too
    dq: Floats  # [n, D]


def forward(x: Operands) -> Forward:
    logits, doubt = form_logits(x.q, x.k, x.scale, x.style or Style(), x.precision, x.k_doubt)
    xp, copies = namespace(logits), x.copies[..., None, :]
    scored, style = None, x.style or Style(rounds_logits=True)
    if x.scores:
        is_eager = style.rounds_logits or style.rounds_product
        scored = x.scores.apply(logits, is_eager * x.precision.roundoff)
    by_token = (scored.values if scored else logits).reshape(*copies.shape[:-2], -1, x.k.shape[-2])
    gap = by_token + xp.where(copies > 0, 0.0, -math.inf)
    largest = xp.max(gap, axis=-1, keepdims=True)
    xp.subtract(by_token, largest, out=gap)
    gap *= copies.clip(0.0, 1.0)  # exp() is several times slower at -inf
    p = xp.exp(gap)
    p *= copies
    total = row_sums(p)[..., None]
    p /= total
    gap, p = gap.reshape(logits.shape), p.reshape(logits.shape)
    lse, sink_p = (largest + xp.log(total)).reshape(logits.shape[:-1]), None
    if x.sinks is not None:
        of_keys, lse = lse, xp.logaddexp(lse, x.sinks)
        p *= xp.exp(of_keys - lse)[..., None]
        sink_p = xp.exp(x.sinks - lse)
    return Forward(logits, gap, p, lse, p @ x.v, sink_p, doubt, scored)


def backward(x: Operands, y: Forward, grad_out: Floats, grad_lse: Floats | None = None) -> Backward:
    # out = p v gives dp = dO vᵀ. The softmax has dp_j/ds_l = p_j ([j = l] - p_l), and so
    # ds_l = p_l (dp_l - Σ_j p_j dp_j). That sum is delta, which equals dO · out.
    dp = grad_out @ transposed(x.v)
    delta = row_dots(y.p, dp)  # so ds is exactly 0 in a row with one key
    if grad_lse is not None:  # dlse/ds_l = p_l
        delta -= grad_lse
    excess = dp - delta[..., None]
    ds = y.p * excess
    dq = y.chained(ds) @ x.k
    dq *= x.scale
    return Backward(grad_out, dp, delta, excess, ds, dq)


def key_gradients(x: Operands, y: Forward, z: Backward) -> tuple[Floats, Floats]:
    """These rows' shares of dk [m, D] and dv [m, Dv]."""
    return transposed(y.chained(z.ds)) @ (x.scale * x.q), transposed(y.p) @ z.grad_out
