"""The Triton forward kernel.

A program owns a tile of rows and walks the union of their index lists in ascending order. It loads
each selected block once, whichever rows share it, and never loads any other.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    NO_BLOCK,
    last_visible_key,
    load_lists,
    load_vectors,
    sequence_span,
    store_vectors,
)


@triton.jit(do_not_specialize=DYNAMIC)
def forward_kernel(
    Q,  # [query tokens, Hq, D]
    K,  # [key tokens, Hkv, D]
    V,  # [key tokens, Hkv, DV]
    Out,  # [query tokens, Hq, DV]
    Lse,  # [query tokens, Hq]
    Indices,  # [query tokens, Hkv, width]
    Counts,  # [query tokens, Hkv]
    QStarts,  # [sequences + 1]
    KStarts,  # [sequences + 1]
    scale,
    kv_heads,
    group,
    width,
    causal,
    tiles,  # row tiles in the longest sequence
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    program = tl.program_id(0)
    tile, kv_head = program % tiles, program // tiles % kv_heads
    sequence = program // tiles // kv_heads
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    if tile * ROWS >= q_len * group:
        return

    rows = tile * ROWS + tl.arange(0, ROWS)
    token = rows // group
    present = token < q_len
    list_index = (q_start + token) * kv_heads + kv_head
    row_index = list_index * group + rows % group
    last_key = last_visible_key(token, q_len, k_len, causal)
    pending = load_lists(Indices, Counts, list_index, present, last_key, width, BLOCK, SLOTS)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    next_block = tl.min(pending, 1)
    block = tl.min(next_block, 0)
    while block != NO_BLOCK:
        row_end = tl.where(next_block == block, last_key + 1, 0)
        for step in range(0, BLOCK, KEYS):
            within = step + tl.arange(0, KEYS)
            key = block * BLOCK + within
            exists = (within < BLOCK) & (key < k_len)
            key_index = (k_start + key) * kv_heads + kv_head
            k = load_vectors(K, key_index, exists, D, D_TILE)
            v = load_vectors(V, key_index, exists, DV, DV_TILE)

            visible = exists[None, :] & (key[None, :] < row_end[:, None])
            logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(logits, 1))
            # Until a row has seen a key its maximum is -inf, and -inf - -inf is NaN.
            shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
            weights = tl.exp(logits - shift[:, None])
            decay = tl.exp(largest - shift)
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
            largest = new_largest
        pending = tl.where(pending == block, NO_BLOCK, pending)
        next_block = tl.min(pending, 1)
        block = tl.min(next_block, 0)

    total = tl.where(total == 0, 1.0, total)  # an empty row gives out = 0 and LSE = -inf
    store_vectors(Out, row_index, present, out / total[:, None], DV, DV_TILE)
    tl.store(Lse + row_index, largest + tl.log(total), mask=present)
