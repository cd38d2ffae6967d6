"""Loads, stores and the softmax step that the Triton kernels share.

A *row* is one query head of one token. Rows are numbered through the tokens of a sequence and the
heads of a GQA group, so any group size fills a tile.
"""

import triton
import triton.language as tl

NO_BLOCK = tl.constexpr(2**31 - 1)

# Sizes that change from case to case must not each get a kernel of their own.
DYNAMIC = [
    *("kv_heads", "group", "width", "causal", "tiles", "blocks", "mask_rows"),
    *("splits", "page_size", "pages", "left_padded", "is_mask", "outputs", "stride", "normalises"),
]


@triton.jit
def sequence_span(starts, sequence):
    start = tl.load(starts + sequence)
    return start.to(tl.int64), tl.load(starts + sequence + 1) - start


@triton.jit
def load_vectors(base, index, present, DIM: tl.constexpr, TILE: tl.constexpr):
    """base: [*, DIM]; index, present: [n]. Returns [n, TILE], zero where nothing is."""
    channels = tl.arange(0, TILE)[None, :]
    mask = present[:, None] & (channels < DIM)
    return tl.load(base + index[:, None] * DIM + channels, mask=mask, other=0.0)


@triton.jit
def store_vectors(base, index, present, vectors, DIM: tl.constexpr, TILE: tl.constexpr):
    channels = tl.arange(0, TILE)[None, :]
    mask = present[:, None] & (channels < DIM)
    tl.store(base + index[:, None] * DIM + channels, vectors.to(base.dtype.element_ty), mask=mask)


@triton.jit
def last_visible_key(token, q_len, k_len, causal):
    return k_len - 1 - causal * (q_len - 1 - token)


@triton.jit
def load_lists(
    indices, counts, index, present, last_key, width, BLOCK: tl.constexpr, SLOTS: tl.constexpr
):
    """Each row's block ids [n, SLOTS], with NO_BLOCK in every slot that shows no key."""
    slots = tl.arange(0, SLOTS)[None, :]
    counted = slots < tl.load(counts + index, mask=present & (last_key >= 0), other=0)[:, None]
    ids = tl.load(indices + index[:, None] * width + slots, mask=counted, other=-1)
    return tl.where((ids >= 0) & (ids <= last_key[:, None] // BLOCK), ids, NO_BLOCK)


@triton.jit
def softmax_step(logits, largest, total):
    """logits: [n, keys]. Returns their weights, the decay of earlier sums, and the new state."""
    risen = tl.maximum(largest, tl.max(logits, 1))
    level = tl.where(risen == float("-inf"), 0.0, risen)  # -inf - -inf is NaN
    weights, decay = tl.exp(logits - level[:, None]), tl.exp(largest - level)
    return weights, decay, risen, total * decay + tl.sum(weights, 1)
