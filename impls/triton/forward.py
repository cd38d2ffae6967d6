"""The Triton forward kernel.

A program owns a tile of rows and follows its walk. It loads each selected block once, whichever
rows share it, and never loads any other. It multiplies all rows with each block, since that
costs less than loading the block again.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.block_steps import LANES, attend_tile, store_attention
from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    last_visible_key,
    load_tokens,
    load_vectors,
    sequence_span,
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

    level = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS, LANES], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    steps = tl.load(Lengths + (q_start + first) * kv_heads + kv_head) * PARTS
    if steps > 0:  # in a loop that may be empty, ptxas waits after each part of a product
        for step in range(steps - 1, -1, -1):  # the tile that causality cuts also sets the level
            block = tl.load(Blocks + walk + step // PARTS)
            selects = (tl.load(Members + walk + step // PARTS) >> member) & 1
            first_key = block * BLOCK + step % PARTS * KEYS
            keys = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
            k = load_tokens(K, k_start + first_key, keys, kv_head, kv_heads, D, D_TILE, KEYS)
            v = load_tokens(V, k_start + first_key, keys, kv_head, kv_heads, DV, DV_TILE, KEYS)
            seen = tl.where(selects != 0, tl.minimum(last_key + 1 - first_key, keys), 0)
            level, total, out = attend_tile(q, k, v, seen, scale, level, total, out)

    store_attention(Out, Lse, row_index, present, level, total, out, DV)
