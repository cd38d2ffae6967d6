"""Flash attention in which each query sees one range of keys. `ranges` has the tables.

A tile's rows are consecutive (token, head) pairs of one sequence and KV head, so a group shares
each load. Their ranges leave no gap, so a key that no query sees is never loaded. There are no
atomics. Other tensors are as in `forward` and `backward`.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    attend,
    load_vectors,
    probabilities,
    sequence_span,
    store_softmax,
    store_vectors,
    tile_place,
)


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


@triton.jit(do_not_specialize=DYNAMIC)
def range_forward_kernel(
    Q,
    K,
    V,
    Sinks,  # [Hq], float32; -inf for none
    Out,
    Lse,
    Firsts,  # [query tokens]
    Ends,
    QStarts,
    scale,
    kv_heads,
    group,
    tiles,  # in the longest sequence
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    sequence, kv_head, first_row = tile_place(tiles, kv_heads, ROWS)
    q_start, q_len = sequence_span(QStarts, sequence)
    if first_row >= q_len * group:
        return

    row = first_row + tl.arange(0, ROWS)
    token, head = q_start + row // group, kv_head * group + row % group
    present, row_index = row < q_len * group, token * (kv_heads * group) + head
    first, end, low, high = load_ranges(Firsts, Ends, token, present)
    q = load_vectors(Q, row_index, present, D, D_TILE)

    # A sink is a first key whose value is zero.
    largest = tl.load(Sinks + head)
    total = tl.full([ROWS], 1.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    for first_key in range(low, high, KEYS):
        key = first_key + tl.arange(0, KEYS)
        key_index = key.to(tl.int64) * kv_heads + kv_head
        k = load_vectors(K, key_index, key < high, D, D_TILE)
        v = load_vectors(V, key_index, key < high, DV, DV_TILE)
        largest, total, out = attend(q, k, v, within(key, first, end), scale, largest, total, out)

    store_softmax(Out, Lse, row_index, present, largest, total, out, DV, DV_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def range_query_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradQ,
    Firsts,  # [query tokens]
    Ends,
    QStarts,
    scale,
    kv_heads,
    group,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Walks the keys as the forward does."""
    sequence, kv_head, first_row = tile_place(tiles, kv_heads, ROWS)
    q_start, q_len = sequence_span(QStarts, sequence)
    if first_row >= q_len * group:
        return

    row = first_row + tl.arange(0, ROWS)
    token, present = q_start + row // group, row < q_len * group
    row_index = (token * kv_heads + kv_head) * group + row % group
    first, end, low, high = load_ranges(Firsts, Ends, token, present)
    q = load_vectors(Q, row_index, present, D, D_TILE)
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse = tl.load(Lse + row_index, mask=present, other=0.0)
    delta = tl.load(Delta + row_index, mask=present, other=0.0)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    for first_key in range(low, high, KEYS):
        key = first_key + tl.arange(0, KEYS)
        key_index = key.to(tl.int64) * kv_heads + kv_head
        k = load_vectors(K, key_index, key < high, D, D_TILE)
        v = load_vectors(V, key_index, key < high, DV, DV_TILE)
        p = probabilities(tl.dot(q, tl.trans(k)), scale, lse[:, None], within(key, first, end))
        grad_logits = p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])
        grad_q = tl.dot(grad_logits.to(k.dtype), k, grad_q)

    store_vectors(GradQ, row_index, present, grad_q * scale, D, D_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def range_key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradK,
    GradV,
    Firsts,  # [key tokens]: of each one's readers
    Ends,
    KStarts,
    scale,
    kv_heads,
    group,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some keys of one sequence and KV head, and walks their readers' rows."""
    sequence, kv_head, first_key = tile_place(tiles, kv_heads, KEYS)
    k_start, k_len = sequence_span(KStarts, sequence)
    if first_key >= k_len:
        return

    key = first_key + tl.arange(0, KEYS)
    exists, key_index = key < k_len, (k_start + key) * kv_heads + kv_head
    first, end, low, high = load_ranges(Firsts, Ends, k_start + key, exists)
    is_read = first < end  # any other key may hold NaN
    k = load_vectors(K, key_index, is_read, D, D_TILE)
    v = load_vectors(V, key_index, is_read, DV, DV_TILE)

    grad_k = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    grad_v = tl.full([KEYS, DV_TILE], 0.0, tl.float32)
    for first_row in range(0, (high - low) * group, ROWS):
        row = first_row + tl.arange(0, ROWS)
        token = low + row // group
        present = token < high
        row_index = (token.to(tl.int64) * kv_heads + kv_head) * group + row % group
        q = load_vectors(Q, row_index, present, D, D_TILE)
        grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
        lse = tl.load(Lse + row_index, mask=present, other=0.0)
        delta = tl.load(Delta + row_index, mask=present, other=0.0)

        p = probabilities(tl.dot(k, tl.trans(q)), scale, lse[None, :], within(token, first, end))
        grad_v = tl.dot(p.to(grad_out.dtype), grad_out, grad_v)
        grad_logits = p * (tl.dot(v, tl.trans(grad_out)) - delta[None, :])
        grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k)

    store_vectors(GradK, key_index, exists, grad_k * scale, D, D_TILE)
    store_vectors(GradV, key_index, exists, grad_v, DV, DV_TILE)
