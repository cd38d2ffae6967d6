"""NSA's selected attention in Triton, forward only. It has one fault: docs/tutorial.md finds it."""

# ruff: noqa: ANN001, ANN201

import torch
import triton
import triton.language as tl


@triton.jit
def nsa_kernel(
    q, k, v, ids, out, scale, tokens, slots, H: tl.constexpr, D: tl.constexpr, B: tl.constexpr
):
    """One program attends for all H heads of one token. They share one KV head."""
    row = tl.program_id(0)
    token = row % tokens
    channels = tl.arange(0, D)[None, :]
    heads = (row * H + tl.arange(0, H))[:, None] * D + channels
    query = tl.load(q + heads)

    top = tl.full([H], -float("inf"), tl.float32)
    total = tl.zeros([H], tl.float32)
    acc = tl.zeros([H, D], tl.float32)
    for slot in range(slots):
        block = tl.load(ids + row * slots + slot)
        if block >= 0:
            keys = block * B + tl.arange(0, B)
            seen = keys <= token
            at = (row - token + keys)[:, None] * D + channels
            logits = tl.dot(query, tl.trans(tl.load(k + at, seen[:, None], 0.0))) * scale
            logits = tl.where(seen[None, :], logits, -float("inf"))
            new_top = tl.maximum(top, tl.max(logits, 1))
            p, shrink = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
            values = tl.load(v + at, seen[:, None], 0.0)
            acc = acc * shrink[:, None] + tl.dot(p.to(values.dtype), values)
            total = total * shrink + tl.sum(p, 1)
            top = new_top
    tl.store(out + heads, acc / total[:, None])


def nsa(q, k, v, block_indices, block_size, scale):
    """q: [batch, T, H, D]; k and v: [batch, T, 1, D]; block_indices: [batch, T, 1, slots]."""
    if k.shape[2] != 1 or v.shape != k.shape:
        raise ValueError("expected one KV head, and v shaped like k")
    batch, tokens, heads, dim = q.shape
    q, k, v, ids = (x.contiguous() for x in (q, k, v, block_indices))
    out = torch.empty_like(q)
    sizes = tokens, ids.shape[-1], heads, dim, block_size
    nsa_kernel[(batch * tokens,)](q, k, v, ids, out, scale, *sizes)
    return out
