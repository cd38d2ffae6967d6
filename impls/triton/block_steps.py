"""What the kernels of NSA and of the masks do with one tile of rows and one of keys.

At full speed they draw all the power that a GPU may, so each instruction that they spare raises
its clock. Logits are in base 2, since tl.exp spends three more on subnormals.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import LOG2_E, load_vectors, softmax_step, store_vectors

LANES = tl.constexpr(8)  # a row's total stays in parts, which no two threads share, until the end
MOST_WEIGHT = tl.constexpr(2.0**15)  # in a lane, so each weight fits in float16
TERMS = tl.constexpr(4)  # for each row: LSE, delta, reach and a spare, so one copy loads them


@triton.jit
def in_lanes(weights):
    return tl.sum(weights.reshape(weights.shape[0], weights.shape[1] // LANES, LANES), 1)


@triton.jit
def attend_tile(q, k, v, seen, scale, level, total, out):
    """Adds the first `seen` keys to each row's softmax. seen, level: [rows]; total: [rows, LANES].

    Weights are relative to `level`, which is some logit of the row and need not be the largest.
    So most tiles need no mask, no maximum and no rescaling.
    """
    products, rate = tl.dot(q, tl.trans(k)), scale * LOG2_E
    weights = tl.exp2(products * rate - tl.where(seen > 0, level, float("inf"))[:, None])
    added, is_cut = in_lanes(weights), (seen > 0) & (seen < k.shape[0])
    if tl.min(((added < MOST_WEIGHT) & ~is_cut[:, None]).to(tl.int32)) == 0:
        visible = tl.arange(0, k.shape[0])[None, :] < seen[:, None]
        logits = tl.where(visible, products * rate, float("-inf"))
        weights, decay, level, _ = softmax_step(logits, level, 0.0, 1.0)
        added, total, out = in_lanes(weights), total * decay[:, None], out * decay[:, None]
    return level, total + added, tl.dot(weights.to(v.dtype), v, out)


@triton.jit
def store_attention(Out, Lse, index, present, level, total, out, DV: tl.constexpr):
    total = tl.sum(total, 1)
    total = tl.where(total == 0, 1.0, total)  # an empty row gives out = 0 and LSE = -inf
    store_vectors(Out, index, present, out * (1 / total)[:, None], DV, out.shape[1])
    tl.store(Lse + index, level / LOG2_E + tl.log(total), mask=present)


@triton.jit
def store_terms(Terms, Out, Lse, GradLse, index, present, grad_out, reach, DV: tl.constexpr):
    """Terms: [*, TERMS]. Returns each row's LSE, and its delta: dO · out less the LSE's gradient.

    reach: [rows], past the last key that each may see.
    """
    out = load_vectors(Out, index, present, DV, grad_out.shape[1]).to(tl.float32)
    lse = tl.load(Lse + index, mask=present, other=0.0) * LOG2_E
    delta = tl.sum(grad_out * out, 1) - tl.load(GradLse + index, mask=present, other=0.0)
    # An empty row has no gradient, whatever arrives for its LSE of -inf.
    delta = tl.where(lse == float("-inf"), 0.0, delta)
    bits = reach.to(tl.float32, bitcast=True)
    terms = tl.join(tl.join(lse, bits), tl.join(delta, bits)).reshape(index.shape[0], TERMS)
    store_vectors(Terms, index, present, terms, TERMS, TERMS)
    return lse, delta


@triton.jit
def load_terms(Terms, index, present):
    """An absent row has a reach of 0."""
    terms = load_vectors(Terms, index, present, TERMS, TERMS).reshape(index.shape[0], 2, 2)
    evens, odds = tl.split(terms)
    lse, bits = tl.split(evens)
    return lse, tl.split(odds)[0], bits.to(tl.int32, bitcast=True)


@triton.jit
def add_query_gradient(q, k, v, grad_out, lse, delta, seen, scale, grad_q):
    """Unscaled. lse, delta, seen: [rows]."""
    visible = tl.arange(0, k.shape[0])[None, :] < seen[:, None]
    log_p = tl.dot(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None]
    p = tl.exp2(tl.where(visible, log_p, float("-inf")))
    grad_logits = p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])
    return tl.dot(grad_logits.to(k.dtype), k, grad_q)


@triton.jit
def add_key_gradients(q, k, v, grad_out, lse, delta, visible, scale, grad_k, grad_v):
    """grad_k is unscaled. lse, delta: [rows]; visible: [keys, rows]."""
    log_p = tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :]
    p = tl.exp2(tl.where(visible, log_p, float("-inf")))
    grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v)
    grad_logits = p * (tl.dot(v, tl.trans(grad_out)) - delta[None, :])
    return tl.dot(grad_logits.to(q.dtype), q, grad_k), grad_v
