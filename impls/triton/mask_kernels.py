"""Flash attention in Triton under a block mask with one plane for each query head.

Mask is [sequences, Hq, mask rows, blocks], and QUERY_BLOCK tokens share a row. If they are several,
a tile that no row selects is not loaded. Other tensors are as in `forward` and `backward`.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.block_steps import (
    LANES,
    add_key_gradients,
    add_query_gradient,
    attend_tile,
    load_terms,
    store_attention,
    store_terms,
)
from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    last_visible_key,
    load_tokens,
    load_vectors,
    sequence_span,
    store_vectors,
)


@triton.jit
def selecting_rows(
    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK: tl.constexpr
):
    """Whether each token selects the block. The two broadcast against each other."""
    row = plane.to(tl.int64) * mask_rows + token // QUERY_BLOCK
    return tl.load(Mask + row * blocks + block, mask=present, other=0) != 0


@triton.jit
def own_tile(tiles, group):
    """This program's plane and tile. Long tiles go first, and a group's lie side by side in Q."""
    member, place = tl.program_id(0) % group, tl.program_id(0) // group
    return place // tiles * group + member, tiles - 1 - place % tiles


@triton.jit(do_not_specialize=DYNAMIC)
def visits_kernel(
    Visits,  # [planes × owners, 1 + others]: how many others an owner meets, and then their ids
    Mask,
    QStarts,
    KStarts,
    kv_heads,
    group,
    causal,
    mask_rows,
    blocks,
    tiles,
    block_size,
    ROWS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
):
    """Lists each tile's blocks, or each block's tiles: a loop that skips some cannot load ahead."""
    owners, others = (blocks, tiles) if BY_BLOCKS else (tiles, blocks)
    plane, owner = tl.program_id(0) // owners, tl.program_id(0) % owners
    _, q_len = sequence_span(QStarts, plane // (kv_heads * group))
    _, k_len = sequence_span(KStarts, plane // (kv_heads * group))
    visits = Visits + tl.program_id(0).to(tl.int64) * (1 + others)

    done, count = 0, 0
    while done < others:
        other = done + tl.arange(0, COLUMNS)
        first, block = (other * ROWS, owner) if BY_BLOCKS else (owner * ROWS, other)
        last_key = last_visible_key(tl.minimum(first + ROWS, q_len) - 1, q_len, k_len, causal)
        wanted = (first < q_len) & (block * block_size <= last_key)
        if QUERY_BLOCK > 1:
            token = first + tl.arange(0, 1 if QUERY_BLOCK % ROWS == 0 else ROWS)[:, None]
            asked = (token < q_len) & wanted
            rows = selecting_rows(Mask, plane, token, asked, block, mask_rows, blocks, QUERY_BLOCK)
            wanted = tl.max(rows.to(tl.int32), 0) != 0
        tl.store(visits + count + tl.cumsum(wanted.to(tl.int32), 0), other, mask=wanted)
        count += tl.sum(wanted.to(tl.int32), 0)
        done += COLUMNS
    tl.store(visits, count)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_forward_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
    Visits,
    Mask,
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    causal,
    mask_rows,
    blocks,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
):
    """A program owns some tokens of one query head."""
    plane, tile = own_tile(tiles, group)
    token = tile * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    present = token < q_len
    row_index = (q_start + token) * kv_heads * group + head
    reach = tl.where(present, last_visible_key(token, q_len, k_len, causal) + 1, 0)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    level = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS, LANES], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    visits = Visits + (plane * tiles + tile).to(tl.int64) * (1 + blocks)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    steps, kv_head = tl.load(visits) * PARTS, head // group
    if steps > 0:  # `forward` explains this, and the order
        for step in range(steps - 1, -1, -1):
            block = tl.load(visits + 1 + step // PARTS)
            first_key = block * BLOCK + step % PARTS * KEYS
            held = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
            k = load_tokens(K, k_start + first_key, held, kv_head, kv_heads, D, D_TILE, KEYS)
            v = load_tokens(V, k_start + first_key, held, kv_head, kv_heads, DV, DV_TILE, KEYS)
            seen = tl.minimum(reach - first_key, held)
            if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
                seen *= selecting_rows(
                    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK
                )
            level, total, out = attend_tile(q, k, v, seen, scale, level, total, out)

    store_attention(Out, Lse, row_index, present, level, total, out, DV)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_query_gradient_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
    GradLse,
    GradOut,
    Terms,
    GradQ,
    Visits,
    Mask,
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    causal,
    mask_rows,
    blocks,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
):
    """Walks the blocks as the forward does."""
    plane, tile = own_tile(tiles, group)
    token = tile * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    present = token < q_len
    row_index = (q_start + token) * kv_heads * group + head
    reach = tl.where(present, last_visible_key(token, q_len, k_len, causal) + 1, 0)
    q = load_vectors(Q, row_index, present, D, D_TILE)
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse, delta = store_terms(Terms, Out, Lse, GradLse, row_index, present, grad_out, reach, DV)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    visits = Visits + (plane * tiles + tile).to(tl.int64) * (1 + blocks)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(tl.load(visits) * PARTS):
        block = tl.load(visits + 1 + step // PARTS)
        first_key = block * BLOCK + step % PARTS * KEYS
        held = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
        k = load_tokens(K, k_start + first_key, held, head // group, kv_heads, D, D_TILE, KEYS)
        v = load_tokens(V, k_start + first_key, held, head // group, kv_heads, DV, DV_TILE, KEYS)
        seen = tl.minimum(reach - first_key, held)
        if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
            on = selecting_rows(Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK)
            seen = tl.where(on, seen, 0)
        grad_q = add_query_gradient(q, k, v, grad_out, lse, delta, seen, scale, grad_q)

    store_vectors(GradQ, row_index, present, grad_q * scale, D, D_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_key_gradient_kernel(
    Q,
    GradOut,
    Terms,
    K,
    V,
    GradK,
    GradV,
    Visits,  # by blocks
    Mask,
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    causal,
    mask_rows,
    blocks,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
):
    """A program owns some keys of one block, and walks its column in each head of the group."""
    owner, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sequence, kv_head, heads = owner // kv_heads, owner % kv_heads, kv_heads * group
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    if block * BLOCK >= k_len:
        return

    key = block * BLOCK + tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    exists = key < tl.minimum(k_len, (block + 1) * BLOCK)
    key_index = (k_start + key) * kv_heads + kv_head
    k = load_vectors(K, key_index, exists, D, D_TILE)
    v = load_vectors(V, key_index, exists, DV, DV_TILE)

    grad_k = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    grad_v = tl.full([KEYS, DV_TILE], 0.0, tl.float32)
    for member in range(group):
        plane = owner * group + member
        visits = Visits + (plane * blocks + block).to(tl.int64) * (1 + tiles)
        for visit in range(tl.load(visits)):
            first = tl.load(visits + 1 + visit) * ROWS
            token, head = first + tl.arange(0, ROWS), kv_head * group + member
            present = token < q_len
            if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
                present = selecting_rows(
                    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK
                )
            q = load_tokens(Q, q_start + first, q_len - first, head, heads, D, D_TILE, ROWS)
            grad_out = load_tokens(
                GradOut, q_start + first, q_len - first, head, heads, DV, DV_TILE, ROWS
            )
            lse, delta, reach = load_terms(Terms, (q_start + token) * heads + head, present)
            grad_k, grad_v = add_key_gradients(
                q, k, v, grad_out, lse, delta, key[:, None] < reach[None, :], scale, grad_k, grad_v
            )

    store_vectors(GradK, key_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(GradV, key_index, exists, grad_v, DV, DV_TILE)
