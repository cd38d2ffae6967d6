"""Flash attention in Triton under a block mask with one plane for each query head.

Mask is [sequences, Hq, mask rows, blocks], and QUERY_BLOCK tokens share a row. If they are several,
a tile that no row selects is not loaded. Other tensors are as in `forward` and `backward`.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    last_visible_key,
    load_vectors,
    sequence_span,
    softmax_step,
    store_vectors,
)


@triton.jit
def selecting_rows(
    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK: tl.constexpr
):
    """Whether each of the tokens [n] selects the block."""
    row = plane.to(tl.int64) * mask_rows + token // QUERY_BLOCK
    return tl.load(Mask + row * blocks + block, mask=present, other=0) != 0


@triton.jit(do_not_specialize=DYNAMIC)
def masked_forward_kernel(
    Q,
    K,
    V,
    Out,
    Lse,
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
    plane, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    present = token < q_len
    row_index = (q_start + token) * kv_heads * group + head
    reach = tl.where(present, last_visible_key(token, q_len, k_len, causal) + 1, 0)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    block, furthest = 0, tl.max(reach, 0)
    while block * BLOCK < furthest:
        selects = selecting_rows(Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK)
        row_end = tl.where(selects, reach, 0)
        if (tl.max(row_end, 0) > block * BLOCK) | (QUERY_BLOCK == 1):
            for step in range(0, BLOCK, KEYS):
                key = block * BLOCK + step + tl.arange(0, KEYS)
                exists = key < tl.minimum(k_len, (block + 1) * BLOCK)
                key_index = (k_start + key) * kv_heads + head // group
                k = load_vectors(K, key_index, exists, D, D_TILE)
                v = load_vectors(V, key_index, exists, DV, DV_TILE)
                visible = exists[None, :] & (key[None, :] < row_end[:, None])
                logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
                weights, decay, largest, total = softmax_step(logits, largest, total)
                out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        block += 1

    total = tl.maximum(total, 1.0)  # only an empty row has less
    store_vectors(Out, row_index, present, out / total[:, None], DV, DV_TILE)
    tl.store(Lse + row_index, largest + tl.log(total), mask=present)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_query_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradQ,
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
    plane, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    present = token < q_len
    row_index = (q_start + token) * kv_heads * group + head
    reach = tl.where(present, last_visible_key(token, q_len, k_len, causal) + 1, 0)
    q = load_vectors(Q, row_index, present, D, D_TILE)
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse = tl.load(Lse + row_index, mask=present, other=0.0)
    delta = tl.load(Delta + row_index, mask=present, other=0.0)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    block, furthest = 0, tl.max(reach, 0)
    while block * BLOCK < furthest:
        selects = selecting_rows(Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK)
        row_end = tl.where(selects, reach, 0)
        if (tl.max(row_end, 0) > block * BLOCK) | (QUERY_BLOCK == 1):
            for step in range(0, BLOCK, KEYS):
                key = block * BLOCK + step + tl.arange(0, KEYS)
                exists = key < tl.minimum(k_len, (block + 1) * BLOCK)
                key_index = (k_start + key) * kv_heads + head // group
                k = load_vectors(K, key_index, exists, D, D_TILE)
                v = load_vectors(V, key_index, exists, DV, DV_TILE)
                visible = exists[None, :] & (key[None, :] < row_end[:, None])
                log_p = tl.dot(q, tl.trans(k)) * scale - lse[:, None]
                p = tl.exp(tl.where(visible, log_p, float("-inf")))
                grad_logits = p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])
                grad_q = tl.dot(grad_logits.to(k.dtype), k, grad_q)
        block += 1

    store_vectors(GradQ, row_index, present, grad_q * scale, D, D_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradK,
    GradV,
    Mask,
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    causal,
    mask_rows,
    blocks,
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
    sequence, kv_head = owner // kv_heads, owner % kv_heads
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
    first_tile = causal * tl.maximum(block * BLOCK + q_len - k_len, 0) // ROWS
    visit, tiles = 0, (q_len + ROWS - 1) // ROWS - first_tile
    while visit < tiles * group:
        member, token = visit // tiles, (first_tile + visit % tiles) * ROWS + tl.arange(0, ROWS)
        plane, present = owner * group + member, token < q_len
        selects = selecting_rows(Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK)
        row_end = tl.where(selects, last_visible_key(token, q_len, k_len, causal) + 1, 0)
        if (tl.max(row_end, 0) > block * BLOCK) | (QUERY_BLOCK == 1):
            row_index = ((q_start + token) * kv_heads + kv_head) * group + member
            q = load_vectors(Q, row_index, present, D, D_TILE)
            grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
            lse = tl.load(Lse + row_index, mask=present, other=0.0)
            delta = tl.load(Delta + row_index, mask=present, other=0.0)
            visible = exists[:, None] & (key[:, None] < row_end[None, :])
            log_p = tl.dot(k, tl.trans(q)) * scale - lse[None, :]
            p = tl.exp(tl.where(visible, log_p, float("-inf")))
            grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v)
            grad_logits = p * (tl.dot(v, tl.trans(grad_out)) - delta[None, :])
            grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k)
        visit += 1

    store_vectors(GradK, key_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(GradV, key_index, exists, grad_v, DV, DV_TILE)
