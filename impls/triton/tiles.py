"""Loads, stores and the softmax step that the Triton kernels share.

A *row* is one query head of one token. A tile holds the rows of as many whole tokens as fit, for
one KV head. A group that is larger than a tile is cut into parts.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

LOG2_E = tl.constexpr(1.4426950408889634)  # tl.exp spends three more instructions on subnormals
ALIGNED = tl.constexpr(8)  # channels in the 16 bytes that the copy engine's strides count in

# Sizes that change from case to case must not each get a kernel of their own.
DYNAMIC = [
    *("kv_heads", "group", "width", "causal", "tiles", "blocks", "mask_rows"),
    *("tile_tokens", "block_size", "piece_size", "owners"),
    *("splits", "page_size", "pages", "capacity", "left_padded", "is_mask", "outputs", "stride"),
    *("normalises", "queries", "keys", "heads", "length", "columns", "diagonals", "top_k"),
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
def load_tokens(
    X, first, count, head, heads, DIM: tl.constexpr, TILE: tl.constexpr, N: tl.constexpr
):
    """X: [tokens, heads, DIM], from `operands.by_tiles`. Returns [N, TILE] of one head.

    Only `count` tokens from `first` on are read. Hopper's copy engine gives zeros after them.
    Plain loads repeat the last one, which is faster than masking.
    """
    if DIM % ALIGNED.value == 0:
        tile = load_ragged(X, first.to(tl.int32), count, [head, 0, 0], 1).reshape(N, TILE)
    else:
        lane, channels = tl.minimum(tl.arange(0, N), count - 1)[:, None], tl.arange(0, TILE)
        places = X + (first * heads + head) * DIM + (lane * (heads * DIM) + channels[None, :])
        tile = tl.load(places, mask=channels[None, :] < DIM, other=0.0)
    return tile


@triton.jit
def store_vectors(base, index, present, vectors, DIM: tl.constexpr, TILE: tl.constexpr):
    channels = tl.arange(0, TILE)[None, :]
    mask = present[:, None] & (channels < DIM)
    tl.store(base + index[:, None] * DIM + channels, vectors.to(base.dtype.element_ty), mask=mask)


@triton.jit
def load_ranges(Firsts, Ends, index, present):
    """Each lane's range, and then the one range that covers them all."""
    first = tl.load(Firsts + index, mask=present, other=0)
    end = tl.load(Ends + index, mask=present, other=0)
    high = tl.max(tl.where(first < end, end, 0), 0)
    return first, end, tl.min(tl.where(first < end, first, high), 0), high


@triton.jit
def within(index, first, end):
    """index: [columns]; first, end: [rows]. Returns [rows, columns]."""
    return (index[None, :] >= first[:, None]) & (index[None, :] < end[:, None])


@triton.jit
def last_visible_key(token, q_len, k_len, causal):
    return k_len - 1 - causal * (q_len - 1 - token)


@triton.jit
def tile_place(tiles, kv_heads, tile_tokens):
    """This program's sequence, KV head and first token. Neighbours share a head, and so L2."""
    program = tl.program_id(0)
    return program // tiles // kv_heads, program // tiles % kv_heads, program % tiles * tile_tokens


@triton.jit
def softmax_step(logits, largest, total, TO_BASE_2: tl.constexpr = LOG2_E):
    """logits: [n, keys]. Returns their weights, the decay of earlier sums, and the new state."""
    risen = tl.maximum(largest, tl.max(logits, 1))
    level = tl.where(risen == float("-inf"), 0.0, risen)  # -inf - -inf is NaN
    weights = tl.exp2((logits - level[:, None]) * TO_BASE_2)
    decay = tl.exp2((largest - level) * TO_BASE_2)
    return weights, decay, risen, total * decay + tl.sum(weights, 1)


@triton.jit
def attend(q, k, v, visible, scale, largest, total, out):
    """Adds one tile of keys to a running softmax. visible: [rows, keys]."""
    logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
    weights, decay, largest, total = softmax_step(logits, largest, total)
    return largest, total, tl.dot(weights.to(v.dtype), v, out * decay[:, None])


@triton.jit
def store_softmax(
    Out, Lse, index, present, largest, total, out, DIM: tl.constexpr, TILE: tl.constexpr
):
    """Ends a running softmax in natural units. An empty row gives out = 0 and LSE = -inf."""
    total = tl.where(total == 0, 1.0, total)
    store_vectors(Out, index, present, out / total[:, None], DIM, TILE)
    tl.store(Lse + index, largest + tl.log(total), mask=present)


@triton.jit
def probabilities(products, scale, lse, visible):
    """Recomputes a softmax from q · k and its LSE. All broadcast against each other."""
    return tl.exp2(tl.where(visible, (products * scale - lse) * LOG2_E, float("-inf")))
