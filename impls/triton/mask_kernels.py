"""Flash attention in Triton under a block mask with one plane for each query head.

Mask is [sequences, Hq, mask rows, blocks], and QUERY_BLOCK tokens share a row. If they are several,
a tile that no row selects is not loaded. Other tensors are as in `forward` and `backward`.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    LOG2_E,
    last_visible_key,
    load_keys,
    load_vectors,
    sequence_span,
    softmax_step,
    store_vectors,
)


@triton.jit
def selecting_rows(
    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK: tl.constexpr
):
    """Whether each token selects the block. The two broadcast against each other."""
    row = plane.to(tl.int64) * mask_rows + token // QUERY_BLOCK
    return tl.load(Mask + row * blocks + block, mask=present, other=0) != 0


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
    KTiles,  # K and V for the copy engine, or None
    VTiles,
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
    plane, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    sequence, head = plane // (kv_heads * group), plane % (kv_heads * group)
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    present = token < q_len
    row_index = (q_start + token) * kv_heads * group + head
    reach = tl.where(present, last_visible_key(token, q_len, k_len, causal) + 1, 0)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)  # logits are in base 2
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    visits = Visits + tl.program_id(0).to(tl.int64) * (1 + blocks)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    count = tl.load(visits)
    # The copy engine cannot stop at a sequence's end, so the last block may need plain loads.
    is_cut = (count > 0) & ((tl.load(visits + count) + 1) * BLOCK > k_len)
    copied = 0 if KTiles is None else (count - is_cut.to(tl.int32)) * PARTS
    for PLAIN in tl.static_range(1 if KTiles is None else 0, 2):
        start, end = (copied, count * PARTS) if PLAIN else (0, copied)
        for step in tl.range(start, end, num_stages=1 if PLAIN and KTiles is not None else None):
            block = tl.load(visits + 1 + step // PARTS)
            first_key, lane = block * BLOCK + step % PARTS * KEYS, tl.arange(0, KEYS)
            held = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
            if PLAIN:
                key_index = (k_start + first_key) * kv_heads + head // group
                k = load_keys(K, key_index, kv_heads, lane, held, D, D_TILE)
                v = load_keys(V, key_index, kv_heads, lane, held, DV, DV_TILE)
            else:
                k = KTiles.load([k_start.to(tl.int32) + first_key, head // group * D])
                v = VTiles.load([k_start.to(tl.int32) + first_key, head // group * DV])

            seen = tl.minimum(reach - first_key, held)
            if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
                seen *= selecting_rows(
                    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK
                )
            logits = tl.dot(q, tl.trans(k)) * (scale * LOG2_E)
            logits = tl.where(lane[None, :] < seen[:, None], logits, float("-inf"))
            weights, decay, largest, total = softmax_step(logits, largest, total, 1.0)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])

    total = tl.maximum(total, 1.0)  # only an empty row has less
    store_vectors(Out, row_index, present, out / total[:, None], DV, DV_TILE)
    tl.store(Lse + row_index, largest / LOG2_E + tl.log(total), mask=present)


@triton.jit(do_not_specialize=DYNAMIC)
def masked_query_gradient_kernel(
    Q,
    K,
    V,
    Out,
    GradLse,
    GradOut,
    Lse,
    Delta,  # [query tokens, Hq], written for the key kernel: dO · out, less GradLse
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
    out = load_vectors(Out, row_index, present, DV, DV_TILE).to(tl.float32)
    # An empty row has no gradient, whatever arrives for its LSE of -inf.
    delta = tl.sum(grad_out * out, 1) - tl.load(GradLse + row_index, mask=present, other=0.0)
    delta = tl.where(lse == float("-inf"), 0.0, delta)
    tl.store(Delta + row_index, delta, mask=present)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    visits = Visits + tl.program_id(0).to(tl.int64) * (1 + blocks)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(tl.load(visits) * PARTS):
        block = tl.load(visits + 1 + step // PARTS)
        first_key, lane = block * BLOCK + step % PARTS * KEYS, tl.arange(0, KEYS)
        held = tl.minimum(k_len, (block + 1) * BLOCK) - first_key
        key_index = (k_start + first_key) * kv_heads + head // group
        k = load_keys(K, key_index, kv_heads, lane, held, D, D_TILE)
        v = load_keys(V, key_index, kv_heads, lane, held, DV, DV_TILE)

        seen = tl.minimum(reach - first_key, held)
        if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
            on = selecting_rows(Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK)
            seen = tl.where(on, seen, 0)
        visible = lane[None, :] < seen[:, None]
        log_p = tl.dot(q, tl.trans(k)) * scale - lse[:, None]
        p = tl.exp2(tl.where(visible, log_p * LOG2_E, float("-inf")))
        grad_logits = p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])
        grad_q = tl.dot(grad_logits.to(k.dtype), k, grad_q)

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
    for member in range(group):
        plane = owner * group + member
        visits = Visits + (plane * blocks + block).to(tl.int64) * (1 + tiles)
        for visit in range(tl.load(visits)):
            token = tl.load(visits + 1 + visit) * ROWS + tl.arange(0, ROWS)
            present = token < q_len
            selects = present
            if QUERY_BLOCK % ROWS != 0:  # otherwise all rows select whatever the tile visits
                selects = selecting_rows(
                    Mask, plane, token, present, block, mask_rows, blocks, QUERY_BLOCK
                )
            row_end = tl.where(selects, last_visible_key(token, q_len, k_len, causal) + 1, 0)
            row_index = ((q_start + token) * kv_heads + kv_head) * group + member
            q = load_vectors(Q, row_index, present, D, D_TILE)
            grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
            lse = tl.load(Lse + row_index, mask=present, other=0.0)
            delta = tl.load(Delta + row_index, mask=present, other=0.0)
            visible = exists[:, None] & (key[:, None] < row_end[None, :])
            log_p = tl.dot(k, tl.trans(q)) * scale - lse[None, :]
            p = tl.exp2(tl.where(visible, log_p * LOG2_E, float("-inf")))
            grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v)
            grad_logits = p * (tl.dot(v, tl.trans(grad_out)) - delta[None, :])
            grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k)

    store_vectors(GradK, key_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(GradV, key_index, exists, grad_v, DV, DV_TILE)
