"""The Triton backward kernels. None uses atomics, so results repeat bit for bit.

Tensors have the shapes given in `forward` and `readers`. A gradient has the shape of its tensor.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.block_steps import (
    add_key_gradients,
    add_query_gradient,
    load_terms,
    store_terms,
)
from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    last_visible_key,
    load_tokens,
    load_vectors,
    sequence_span,
    store_vectors,
    tile_place,
)
from sparsecheck.impls.triton.walk_kernels import seated_tokens, walk_start


@triton.jit(do_not_specialize=DYNAMIC)
def query_gradient_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
    GradOut,
    GradLse,
    Terms,  # [query tokens, Hq, TERMS], written for the key kernel
    GradQ,
    Blocks,
    Members,
    Lengths,
    Seats,
    QStarts,
    KStarts,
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
    """Follows the same walk as the forward."""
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
    reach = last_visible_key(token, q_len, k_len, causal) + 1
    walk = walk_start(q_start + first, held, kv_head, kv_heads, width)
    q = load_vectors(Q, row_index, present, D, D_TILE)
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse, delta = store_terms(Terms, Out, Lse, GradLse, row_index, present, grad_out, reach, DV)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(tl.load(Lengths + (q_start + first) * kv_heads + kv_head) * PARTS):
        block = tl.load(Blocks + walk + step // PARTS)
        selects = (tl.load(Members + walk + step // PARTS) >> member) & 1
        first_key = block * BLOCK + step % PARTS * KEYS
        keys = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
        k = load_tokens(K, k_start + first_key, keys, kv_head, kv_heads, D, D_TILE, KEYS)
        v = load_tokens(V, k_start + first_key, keys, kv_head, kv_heads, DV, DV_TILE, KEYS)
        seen = tl.where(selects != 0, tl.minimum(reach - first_key, keys), 0)
        grad_q = add_query_gradient(q, k, v, grad_out, lse, delta, seen, scale, grad_q)

    store_vectors(GradQ, row_index, present, grad_q * scale, D, D_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Terms,
    PartK,  # [pieces, BLOCK, D], float32
    PartV,  # [pieces, BLOCK, DV], float32
    Readers,
    ReaderStarts,
    PieceStarts,
    PieceOwners,
    KStarts,
    scale,
    kv_heads,
    group,
    blocks,  # in the longest sequence
    owners,
    piece_size,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some keys of one block, and gathers the rows of one piece of its readers."""
    piece = tl.program_id(0)
    owner = tl.load(PieceOwners + piece)
    if owner == owners:
        return
    block, kv_head = owner % blocks, owner // blocks % kv_heads
    k_start, k_len = sequence_span(KStarts, owner // blocks // kv_heads)
    first_reader, readers = sequence_span(ReaderStarts, owner)
    skipped = (piece - tl.load(PieceStarts + owner)) * piece_size
    first_reader, readers = first_reader + skipped, tl.minimum(readers - skipped, piece_size)

    within = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    key = block * BLOCK + within
    exists = (within < BLOCK) & (key < k_len)
    key_index = (k_start + key) * kv_heads + kv_head
    k = load_vectors(K, key_index, exists, D, D_TILE)
    v = load_vectors(V, key_index, exists, DV, DV_TILE)

    grad_k = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    grad_v = tl.full([KEYS, DV_TILE], 0.0, tl.float32)
    # A tile holds whole tokens, so that no row's place needs a division inside the loop.
    tile_tokens, parts = tl.maximum(ROWS // group, 1), (group + ROWS - 1) // ROWS
    member, heads = tl.arange(0, ROWS) // group, tl.arange(0, ROWS) % group
    for step in range((readers + tile_tokens - 1) // tile_tokens * parts):
        reader, head = step // parts * tile_tokens + member, step % parts * ROWS + heads
        listed = (member < tile_tokens) & (reader < readers) & (head < group)
        token = tl.load(Readers + first_reader + reader, mask=listed, other=-1)
        present = token >= 0
        row_index = token.to(tl.int64) * (kv_heads * group) + (kv_head * group + head)
        q = load_vectors(Q, row_index, present, D, D_TILE)
        grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
        lse, delta, reach = load_terms(Terms, row_index, present)
        grad_k, grad_v = add_key_gradients(
            q, k, v, grad_out, lse, delta, key[:, None] < reach[None, :], scale, grad_k, grad_v
        )

    part_index = piece.to(tl.int64) * BLOCK + within
    store_vectors(PartK, part_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(PartV, part_index, exists, grad_v, DV, DV_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def sum_pieces_kernel(
    Parts,  # [pieces, block size, D]
    Grad,  # [key tokens, Hkv, D]
    PieceStarts,
    KStarts,
    kv_heads,
    blocks,
    block_size,
    D: tl.constexpr,
    D_TILE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """In the order of the pieces. A block without readers has none, and gets zeros."""
    owner = tl.program_id(0)
    block, kv_head = owner % blocks, owner // blocks % kv_heads
    k_start, k_len = sequence_span(KStarts, owner // blocks // kv_heads)
    first_piece, pieces = sequence_span(PieceStarts, owner)
    within = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    key = block * block_size + within
    exists = (within < block_size) & (key < k_len)

    grad = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    for piece in range(pieces):
        grad += load_vectors(Parts, (first_piece + piece) * block_size + within, exists, D, D_TILE)
    store_vectors(Grad, (k_start + key) * kv_heads + kv_head, exists, grad, D, D_TILE)
