"""Attention over one tensor of latents, each of DV value channels and then ROPE others.

The two parts get a tile each, since 576 channels in one would be padded to 1,024. A program owns
some heads of one token's group, which all see the same keys.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import (
    DYNAMIC,
    load_vectors,
    probabilities,
    softmax_step,
    store_softmax,
)


@triton.jit
def part_places(base, index, present, D: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr):
    """base: [*, D]; index, present: [n]. The pointers [n, TILE] to COUNT channels, and a mask."""
    channels = tl.arange(0, TILE)[None, :]
    return base + index[:, None] * D + channels, present[:, None] & (channels < COUNT)


@triton.jit
def load_parts(
    base,
    index,
    present,
    DV: tl.constexpr,
    ROPE: tl.constexpr,
    DV_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
):
    """Returns [n, DV_TILE] and [n, ROPE_TILE], zero where nothing is."""
    values, has_value = part_places(base, index, present, DV + ROPE, DV, DV_TILE)
    ropes, has_rope = part_places(base + DV, index, present, DV + ROPE, ROPE, ROPE_TILE)
    return tl.load(values, mask=has_value, other=0.0), tl.load(ropes, mask=has_rope, other=0.0)


@triton.jit
def attend_latents(q, q_rope, kv, k_rope, live, has_gaps, scale, largest, total, out):
    """Adds one tile of latents to a running softmax. live: [keys]."""
    # Where one product feeds another, Triton has each warp group work out the whole of the first.
    # It sees no such chain across two scaled terms, or through a branch.
    logits = tl.dot(q, tl.trans(kv)) * scale + tl.dot(q_rope, tl.trans(k_rope)) * scale
    if has_gaps:
        logits = tl.where(live[None, :], logits, float("-inf"))
    weights, decay, largest, total = softmax_step(logits, largest, total)
    return largest, total, tl.dot(weights.to(kv.dtype), kv, out * decay[:, None])


@triton.jit
def listed_keys(Indices, owner, slot, width, first, end, kv_heads):
    """For some slots of a (token, KV head): their keys' places in KV, and which are no padding."""
    ids = tl.load(Indices + owner * width + slot, mask=slot < width, other=-1)
    live = (ids >= 0) & (ids < end - first)
    return ((first + ids) * kv_heads + (owner % kv_heads).to(tl.int32)).to(tl.int64), live


@triton.jit(do_not_specialize=DYNAMIC)
def sparse_forward_kernel(
    Q,  # [query tokens, Hq, DV + ROPE]
    KV,  # [key tokens, Hkv, DV + ROPE]
    Out,  # [query tokens, Hq, DV]
    Lse,  # [query tokens, Hq]
    Indices,  # [query tokens, Hkv, width]
    Firsts,  # [query tokens]: the first key of each one's sequence
    Ends,  # [query tokens]: past the last that it may see
    scale,
    kv_heads,
    group,
    width,
    DV: tl.constexpr,
    ROPE: tl.constexpr,
    DV_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    owner, member = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    present, row_index = member < group, owner * group + member
    first, end = tl.load(Firsts + owner // kv_heads), tl.load(Ends + owner // kv_heads)
    q, q_rope = load_parts(Q, row_index, present, DV, ROPE, DV_TILE, ROPE_TILE)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    for first_slot in range(0, width, KEYS):
        slot = first_slot + tl.arange(0, KEYS)
        key_index, live = listed_keys(Indices, owner, slot, width, first, end, kv_heads)
        kv, k_rope = load_parts(KV, key_index, live, DV, ROPE, DV_TILE, ROPE_TILE)
        has_gaps = width > 0  # any slot may be padding, but a constant would remove the branch
        largest, total, out = attend_latents(
            q, q_rope, kv, k_rope, live, has_gaps, scale, largest, total, out
        )

    store_softmax(Out, Lse, row_index, present, largest, total, out, DV, DV_TILE)


@triton.jit(do_not_specialize=DYNAMIC)
def sparse_backward_kernel(
    Q,
    KV,
    GradOut,
    Lse,
    Delta,
    GradQ,
    GradKV,  # float32, zero at first
    Indices,
    Firsts,
    Ends,
    scale,
    kv_heads,
    group,
    width,
    DV: tl.constexpr,
    ROPE: tl.constexpr,
    DV_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Gathers as the forward does, and scatters into GradKV with atomics, in no fixed order."""
    D: tl.constexpr = DV + ROPE
    owner, member = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    present, row_index = member < group, owner * group + member
    first, end = tl.load(Firsts + owner // kv_heads), tl.load(Ends + owner // kv_heads)
    q, q_rope = load_parts(Q, row_index, present, DV, ROPE, DV_TILE, ROPE_TILE)
    grad_out = load_vectors(GradOut, row_index, present, DV, DV_TILE)
    lse = tl.load(Lse + row_index, mask=present, other=0.0)
    delta = tl.load(Delta + row_index, mask=present, other=0.0)

    grad_q = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    grad_q_rope = tl.full([ROWS, ROPE_TILE], 0.0, tl.float32)
    for first_slot in range(0, width, KEYS):
        slot = first_slot + tl.arange(0, KEYS)
        key_index, live = listed_keys(Indices, owner, slot, width, first, end, kv_heads)
        kv, k_rope = load_parts(KV, key_index, live, DV, ROPE, DV_TILE, ROPE_TILE)
        products = tl.dot(q, tl.trans(kv), tl.dot(q_rope, tl.trans(k_rope)))
        p = probabilities(products, scale, lse[:, None], live[None, :])
        grad_logits = (p * (tl.dot(grad_out, tl.trans(kv)) - delta[:, None])).to(kv.dtype)
        grad_q = tl.dot(grad_logits, kv, grad_q)
        grad_q_rope = tl.dot(grad_logits, k_rope, grad_q_rope)

        # The value channels serve as a key and as a value, and get the gradients of both.
        grad_kv = tl.dot(tl.trans(grad_logits), q) * scale
        grad_kv = tl.dot(tl.trans(p.to(kv.dtype)), grad_out, grad_kv)
        values, has_value = part_places(GradKV, key_index, live, D, DV, DV_TILE)
        tl.atomic_add(values, grad_kv, mask=has_value, sem="relaxed")
        grad_k_rope = tl.dot(tl.trans(grad_logits), q_rope) * scale
        ropes, has_rope = part_places(GradKV + DV, key_index, live, D, ROPE, ROPE_TILE)
        tl.atomic_add(ropes, grad_k_rope, mask=has_rope, sem="relaxed")

    q_values, has_q_value = part_places(GradQ, row_index, present, D, DV, DV_TILE)
    tl.store(q_values, (grad_q * scale).to(q.dtype), mask=has_q_value)
    q_ropes, has_q_rope = part_places(GradQ + DV, row_index, present, D, ROPE, ROPE_TILE)
    tl.store(q_ropes, (grad_q_rope * scale).to(q.dtype), mask=has_q_rope)


@triton.jit(do_not_specialize=DYNAMIC)
def cache_split_kernel(
    Q,  # [batch, Hq, DV + ROPE]
    KV,  # [pages, page size, Hkv, DV + ROPE]
    PartOut,  # [batch, Hq, splits, DV]
    PartLse,  # [batch, Hq, splits]
    Lengths,  # [batch]
    Tokens,  # [batch, capacity]: the token of KV that each place of a sequence has
    scale,
    kv_heads,
    group,
    splits,
    capacity,
    left_padded,
    DV: tl.constexpr,
    ROPE: tl.constexpr,
    DV_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Attends one split's share of a sequence's keys, for `decode_kernels` to merge."""
    owner, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    sequence, kv_head = owner // kv_heads, (owner % kv_heads).to(tl.int32)
    member = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    present, row_index = member < group, owner * group + member
    q, q_rope = load_parts(Q, row_index, present, DV, ROPE, DV_TILE, ROPE_TILE)
    length = tl.load(Lengths + sequence)
    origin, share = left_padded * (capacity - length), (length + splits - 1) // splits
    first, end = origin + split * share, origin + tl.minimum((split + 1) * share, length)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    if first < end:  # for ptxas, as in `forward`
        for first_place in range(first, end, KEYS):
            place = first_place + tl.arange(0, KEYS)
            live = place < end
            token = tl.load(Tokens + sequence * capacity + place, mask=live, other=0)
            key_index = (token * kv_heads + kv_head).to(tl.int64)
            kv, k_rope = load_parts(KV, key_index, live, DV, ROPE, DV_TILE, ROPE_TILE)
            largest, total, out = attend_latents(
                q, q_rope, kv, k_rope, live, first_place + KEYS > end, scale, largest, total, out
            )

    part_index = row_index * splits + split
    store_softmax(PartOut, PartLse, part_index, present, largest, total, out, DV, DV_TILE)
