"""The Triton backward kernels. Neither uses atomics, so results repeat bit for bit.

Tensors have the shapes given in `forward`; each gradient has the shape of its tensor.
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
def query_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,  # [query tokens, Hq]: dO · out, less the gradient of the LSE
    GradQ,
    Indices,
    Counts,
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    width,
    causal,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """Walks the blocks as the forward does."""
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
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse = tl.load(Lse + row_index, mask=present, other=0.0)
    delta = tl.load(Delta + row_index, mask=present, other=0.0)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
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
            log_p = tl.dot(q, tl.trans(k)) * scale - lse[:, None]
            p = tl.exp(tl.where(visible, log_p, float("-inf")))
            grad_logits = p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])
            grad_q = tl.dot(grad_logits.to(k.dtype), k, grad_q)
        pending = tl.where(pending == block, NO_BLOCK, pending)
        next_block = tl.min(pending, 1)
        block = tl.min(next_block, 0)

    store_vectors(GradQ, row_index, present, grad_q * scale, D, D_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradK,
    GradV,
    Readers,  # the query tokens that see each block, list after list
    ReaderStarts,  # [sequences × Hkv × blocks + 1]
    QStarts,
    KStarts,
    scale,
    kv_heads,
    group,
    causal,
    blocks,  # blocks in the longest sequence
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some keys of one block, and gathers the rows that selected it."""
    owner = tl.program_id(0)
    block, kv_head = owner % blocks, owner // blocks % kv_heads
    sequence = owner // blocks // kv_heads
    q_start, q_len = sequence_span(QStarts, sequence)
    k_start, k_len = sequence_span(KStarts, sequence)
    first_reader, readers = sequence_span(ReaderStarts, owner)

    within = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    key = block * BLOCK + within
    exists = (within < BLOCK) & (key < k_len)
    key_index = (k_start + key) * kv_heads + kv_head
    k = load_vectors(K, key_index, exists & (readers > 0), D, D_TILE)
    v = load_vectors(V, key_index, exists & (readers > 0), DV, DV_TILE)

    grad_k = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    grad_v = tl.full([KEYS, DV_TILE], 0.0, tl.float32)
    done = 0
    while done < readers * group:
        rows = done + tl.arange(0, ROWS)
        present = rows < readers * group
        token = tl.load(Readers + first_reader + rows // group, mask=present, other=0)
        row_index = (token * kv_heads + kv_head) * group + rows % group
        q = load_vectors(Q, row_index, present, D, D_TILE)
        grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
        lse = tl.load(Lse + row_index, mask=present, other=0.0)
        delta = tl.load(Delta + row_index, mask=present, other=0.0)

        last_key = last_visible_key(token - q_start, q_len, k_len, causal)
        visible = exists[:, None] & present[None, :] & (key[:, None] <= last_key[None, :])
        log_p = tl.dot(k, tl.trans(q)) * scale - lse[None, :]
        p = tl.exp(tl.where(visible, log_p, float("-inf")))
        grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v)
        grad_logits = p * (tl.dot(v, tl.trans(grad_out)) - delta[None, :])
        grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k)
        done += ROWS

    store_vectors(GradK, key_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(GradV, key_index, exists, grad_v, DV, DV_TILE)
