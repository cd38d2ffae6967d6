"""The general kernels: flash attention over each query's range of keys, which masks may thin out.

A tile's rows are consecutive (query, head) pairs of one sequence and KV head, so a group shares
each load. Every feature is a run-time branch on the `plan`, and there are no atomics. All three
kernels form the same tiles of logits, so the backward gets the forward's bits.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.load_kernels import (
    find_owner,
    find_rows,
    load_keys_and_values,
    load_sizes,
)
from sparsecheck.impls.triton.logit_kernels import (
    any_of,
    bias_places,
    form_logits,
    logit_gradients,
    masked_bias,
    seen_keys,
)
from sparsecheck.impls.triton.tiles import (
    load_ranges,
    load_vectors,
    softmax_step,
    store_softmax,
    store_vectors,
)

UNSPECIALISED = ["K", "V", "tiles"]  # K and V may lie at any address


@triton.jit(do_not_specialize=UNSPECIALISED)
def range_forward_kernel(
    Q,  # [query tokens, Hq, D]
    K,  # as `storage` describes; fp8 comes as bytes
    V,
    Sinks,  # [Hq], float32; -inf for none
    PartOut,  # [query tokens, Hq, splits, DV], float32
    PartLse,  # [query tokens, Hq, splits]
    plan,
    tiles,  # in the longest sequence
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some rows, and one split's share of their tiles of keys."""
    sizes = load_sizes(plan)
    owner, first_row = find_owner(plan, sizes, tiles, ROWS)
    if first_row >= owner.q_len * sizes.group:
        return

    rows, low, high = find_rows(plan, sizes, owner, first_row, ROWS)
    q = load_vectors(Q, rows.at, rows.present, D, D_TILE)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = (high - low + splits * KEYS - 1) // (splits * KEYS) * KEYS
    start = low + split * share

    # A sink is a first key whose value is zero.
    largest = tl.where(split == 0, tl.load(Sinks + rows.head), float("-inf"))
    total = tl.full([ROWS], 1.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    for first_key in range(start, tl.minimum(start + share, high), KEYS):
        key = first_key + tl.arange(0, KEYS)
        bias = masked_bias(plan, sizes, owner, rows, key)
        seen = seen_keys(bias)
        if any_of(seen):
            k, v = load_keys_and_values(
                Q, K, V, plan, sizes, owner, key, seen, D, DV, D_TILE, DV_TILE
            )
            logits, _ = form_logits(plan, sizes, owner, rows, key, q, k, bias)
            weights, decay, largest, total = softmax_step(logits, largest, total)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])

    part = rows.at * splits + split
    store_softmax(PartOut, PartLse, part, rows.present, largest, total, out, DV, DV_TILE)


@triton.jit
def load_row_inputs(
    Q,
    GradOut,
    Lse,
    Delta,
    rows,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
):
    q = load_vectors(Q, rows.at, rows.present, D, D_TILE)
    grad_out = load_vectors(GradOut, rows.at, rows.present, DV, DV_TILE)
    lse = tl.load(Lse + rows.at, mask=rows.present, other=0.0)
    return q, grad_out, lse, tl.load(Delta + rows.at, mask=rows.present, other=0.0)


@triton.jit(do_not_specialize=UNSPECIALISED)
def range_query_gradient_kernel(
    Q,
    K,
    V,
    GradOut,  # [query tokens, Hq, DV]
    Lse,  # [query tokens, Hq]
    Delta,  # likewise
    GradQ,
    GradBias,  # float32, zero at first
    plan,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Walks the keys as a forward without splits does."""
    sizes = load_sizes(plan)
    owner, first_row = find_owner(plan, sizes, tiles, ROWS)
    if first_row >= owner.q_len * sizes.group:
        return

    rows, low, high = find_rows(plan, sizes, owner, first_row, ROWS)
    q, grad_out, lse, delta = load_row_inputs(Q, GradOut, Lse, Delta, rows, D, DV, D_TILE, DV_TILE)

    grad_q = tl.full([ROWS, D_TILE], 0.0, tl.float32)
    for first_key in range(low, high, KEYS):
        key = first_key + tl.arange(0, KEYS)
        bias = masked_bias(plan, sizes, owner, rows, key)
        seen = seen_keys(bias)
        if any_of(seen):
            k, v = load_keys_and_values(
                Q, K, V, plan, sizes, owner, key, seen, D, DV, D_TILE, DV_TILE
            )
            logits, cap_derivative = form_logits(plan, sizes, owner, rows, key, q, k, bias)
            _, grad_logits, grad_uncapped = logit_gradients(
                logits, cap_derivative, v, grad_out, lse, delta
            )
            grad_q = tl.dot(grad_uncapped.to(k.dtype), k, grad_q)
            if sizes.bias_width > 0:
                places = bias_places(GradBias, sizes, rows, key)
                tl.store(places, grad_logits, mask=bias > float("-inf"))

    store_vectors(GradQ, rows.at, rows.present, grad_q * plan.scale, D, D_TILE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def range_key_gradient_kernel(
    Q,
    K,
    V,
    GradOut,
    Lse,
    Delta,
    GradK,  # [key tokens, Hkv, D]
    GradV,  # [key tokens, Hkv, DV]
    Firsts,  # [key tokens]: of the queries whose ranges hold each
    Ends,
    plan,
    tiles,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some keys of one sequence and KV head, and walks their readers' rows."""
    sizes = load_sizes(plan)
    owner, first_key = find_owner(plan, sizes, tiles, KEYS)
    if first_key >= owner.k_len:
        return

    key = first_key + tl.arange(0, KEYS)
    exists, token = key < owner.k_len, owner.k_start + key
    k, v = load_keys_and_values(Q, K, V, plan, sizes, owner, key, exists, D, DV, D_TILE, DV_TILE)
    _first, _end, low, high = load_ranges(Firsts, Ends, token, exists)
    origin = owner.q_start.to(tl.int32)

    grad_k = tl.full([KEYS, D_TILE], 0.0, tl.float32)
    grad_v = tl.full([KEYS, DV_TILE], 0.0, tl.float32)
    for first_row in range((low - origin) * sizes.group, (high - origin) * sizes.group, ROWS):
        rows, _low, _high = find_rows(plan, sizes, owner, first_row, ROWS)
        bias = masked_bias(plan, sizes, owner, rows, key)
        if any_of(seen_keys(bias)):
            q, grad_out, lse, delta = load_row_inputs(
                Q, GradOut, Lse, Delta, rows, D, DV, D_TILE, DV_TILE
            )
            logits, cap_derivative = form_logits(plan, sizes, owner, rows, key, q, k, bias)
            p, _, grad_uncapped = logit_gradients(logits, cap_derivative, v, grad_out, lse, delta)
            grad_v = tl.dot(tl.trans(p.to(q.dtype)), grad_out, grad_v)
            grad_k = tl.dot(tl.trans(grad_uncapped.to(q.dtype)), q, grad_k)

    at = token * sizes.kv_heads + owner.kv_head
    store_vectors(GradK, at, exists, grad_k * plan.scale, D, D_TILE)
    store_vectors(GradV, at, exists, grad_v, DV, DV_TILE)
