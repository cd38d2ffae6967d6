"""The Triton forward kernel.

A program owns a tile of rows and follows its walk. It loads each selected block once, whichever
rows share it, and never loads any other. Loading from L2 bounds it, so multiplying all rows with
each block costs nothing more.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    LOG2_E,
    last_visible_key,
    load_tokens,
    load_vectors,
    sequence_span,
    store_vectors,
    tile_place,
)
from sparsecheck.impls.triton.walk_kernels import seated_tokens, walk_start


@triton.jit(do_not_specialize=DYNAMIC)
def forward_kernel(
    Q,  # [query tokens, Hq, D]
    K,  # [key tokens, Hkv, D]
    V,  # [key tokens, Hkv, DV]
    Out,  # [query tokens, Hq, DV]
    Lse,  # [query tokens, Hq]
    Blocks,  # these four are the walks
    Members,
    Lengths,
    Seats,
    QStarts,  # [sequences + 1]
    KStarts,  # [sequences + 1]
    scale,
    kv_heads,
    group,
    width,
    causal,
    tiles,
    tile_tokens,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    sequence, kv_head, first = tile_place(tiles, kv_heads, tile_tokens)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    if first >= q_len:
        return

    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    member, held = rows // group, tl.minimum(tile_tokens, q_len - first)
    token = seated_tokens(Seats, q_start + first, member, held, kv_head, kv_heads)
    present = member < held
    row_index = ((q_start + token) * kv_heads + kv_head) * group + rows % group
    last_key = last_visible_key(token, q_len, k_len, causal)
    walk = walk_start(q_start + first, held, kv_head, kv_heads, width)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)  # logits are in base 2
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(tl.load(Lengths + (q_start + first) * kv_heads + kv_head) * PARTS):
        block = tl.load(Blocks + walk + step // PARTS)
        selects = (tl.load(Members + walk + step // PARTS) >> member) & 1
        first_key, lane = block * BLOCK + step % PARTS * KEYS, tl.arange(0, KEYS)
        keys = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
        k = load_tokens(K, k_start + first_key, keys, kv_head, kv_heads, D, D_TILE, KEYS)
        v = load_tokens(V, k_start + first_key, keys, kv_head, kv_heads, DV, DV_TILE, KEYS)

        seen = tl.where(selects != 0, tl.minimum(last_key + 1 - first_key, keys), 0)
        visible = lane[None, :] < seen[:, None]
        logits = tl.where(visible, tl.dot(q, tl.trans(k)) * (scale * LOG2_E), float("-inf"))
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        # Until a row has seen a key its maximum is -inf, and -inf - -inf is NaN.
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        weights = tl.exp2(logits - shift[:, None])
        decay = tl.exp2(largest - shift)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        largest = new_largest

    total = tl.where(total == 0, 1.0, total)  # an empty row gives out = 0 and LSE = -inf
    store_vectors(Out, row_index, present, out / total[:, None], DV, DV_TILE)
    tl.store(Lse + row_index, largest / LOG2_E + tl.log(total), mask=present)
