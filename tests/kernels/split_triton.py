"""A small, right Triton kernel with splits. Tests seed their faults into copies of its text."""

import torch
import triton
import triton.language as tl

import sparsecheck

TILE, MOST_SPLITS = 16, 4


@triton.jit
def _attend(q_ptr, k_ptr, v_ptr, parts_ptr, lses_ptr, length, splits, scale, T: tl.constexpr):
    split, lanes = tl.program_id(0), tl.arange(0, T)
    q = tl.load(q_ptr + lanes).to(tl.float32)
    each = tl.cdiv(length, splits)
    start = split * each
    end = tl.minimum(start + each, length)
    largest, total, acc = -1e30, 0.0, tl.zeros([T], tl.float32)
    for first in range(start, end, T):
        keys = first + lanes
        inside = keys < end
        offsets = keys[:, None] * T + lanes[None, :]
        k = tl.load(k_ptr + offsets, mask=inside[:, None], other=0.0).to(tl.float32)
        v = tl.load(v_ptr + offsets, mask=inside[:, None], other=0.0).to(tl.float32)
        logits = tl.where(inside, tl.sum(k * q[None, :], 1) * scale, float("-inf"))
        raised = tl.maximum(largest, tl.max(logits, 0))
        alpha, p = tl.exp(largest - raised), tl.exp(logits - raised)
        total = total * alpha + tl.sum(p, 0)
        acc = acc * alpha + tl.sum(p[:, None] * v, 0)
        largest = raised
    tl.store(parts_ptr + split * T + lanes, acc / total)
    tl.store(lses_ptr + split, largest + tl.log(total))


@triton.jit
def _merge(parts_ptr, lses_ptr, out_ptr, splits, S: tl.constexpr, T: tl.constexpr):
    numbers, lanes = tl.arange(0, S), tl.arange(0, T)
    is_used = numbers < splits
    lses = tl.load(lses_ptr + numbers, mask=is_used, other=float("-inf"))
    parts = tl.load(parts_ptr + numbers[:, None] * T + lanes, mask=is_used[:, None], other=0.0)
    weights = tl.exp(lses - tl.max(lses, 0))
    tl.store(out_ptr + lanes, tl.sum(weights[:, None] * parts, 0) / tl.sum(weights, 0))


def attend(q, k, v, scale):
    """q: [D]; k, v: [keys, D]."""
    length = len(k)
    splits = 1
    if length > 20:
        splits = 3
    parts, lses = q.new_empty(splits, TILE, dtype=torch.float32), q.new_empty(splits).float()
    out = torch.empty_like(q)
    _attend[(splits,)](q, k, v, parts, lses, length, splits, scale, TILE)
    _merge[(1,)](parts, lses, out, splits, MOST_SPLITS, TILE)
    return out


DOMAIN = sparsecheck.Domain(
    op="dense",
    dtype="fp16",
    head_dim=TILE,
    value_dim="same",
    group=1,
    kv_heads=1,
    sequences=1,
    queries="one",
    length="1..150",
    layout="batched",
    causal=False,
    window="none",
    sinks="none",
    strided=False,
    values="normal,zero-q,peaked,rising,negative",
)


@sparsecheck.adapter(DOMAIN, backward=False)
def kernel(case):
    t = case.tensors("bthd")
    return attend(t.q[0, 0, 0], t.k[0, :, 0], t.v[0, :, 0], case.scale)[None, None, None]
