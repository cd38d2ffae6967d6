"""How the general kernels find their work, and read K and V. `plan` has the tables."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsecheck.impls.triton.plan import Sizes
from sparsecheck.impls.triton.tiles import load_ranges, sequence_span, tile_place

SIZE_COUNT = tl.constexpr(len(Sizes._fields))


class Owner(NamedTuple):
    """The sequence and KV head for which a program works."""

    sequence: tl.tensor
    kv_head: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor
    padding: tl.tensor


class Rows(NamedTuple):
    """Consecutive (query, head) pairs of one owner. Each field is [ROWS]."""

    present: tl.tensor
    query: tl.tensor  # within the sequence
    head: tl.tensor
    at: tl.tensor  # in [query tokens × Hq]
    position: tl.tensor
    first: tl.tensor  # of its range, within the sequence
    end: tl.tensor


@triton.jit
def load_sizes(plan):
    sizes = ()  # type: tuple[tl.tensor, ...]
    for field in tl.static_range(SIZE_COUNT):
        sizes += (tl.load(plan.sizes + field),)
    return Sizes(*sizes)


@triton.jit
def find_owner(plan, sizes, tiles, LANES: tl.constexpr):
    """This program's owner, and the first row or key of its tile."""
    sequence, kv_head, first = tile_place(tiles, sizes.kv_heads, LANES)
    q_start, q_len = sequence_span(plan.q_starts, sequence)
    k_start, k_len = sequence_span(plan.k_starts, sequence)
    padding = tl.load(plan.paddings + sequence)
    return Owner(sequence.to(tl.int64), kv_head, q_start, q_len, k_start, k_len, padding), first


@triton.jit
def find_rows(plan, sizes, owner, first_row, ROWS: tl.constexpr):
    """The rows, and then the one range that covers all of theirs."""
    row = first_row + tl.arange(0, ROWS)
    query, head = row // sizes.group, owner.kv_head * sizes.group + row % sizes.group
    present, token = query < owner.q_len, owner.q_start + query
    at = token * (sizes.kv_heads * sizes.group) + head
    position = tl.load(plan.positions + token, mask=present, other=0)
    first, end, low, high = load_ranges(plan.firsts, plan.ends, token, present)
    origin = owner.k_start.to(tl.int32)
    rows = Rows(present, query, head, at, position, first - origin, end - origin)
    return rows, low - origin, high - origin


@triton.jit
def offsets_of(Strides, page, slot, kv_head):
    """int64, as the strides are."""
    return page * tl.load(Strides) + slot * tl.load(Strides + 1) + kv_head * tl.load(Strides + 2)


@triton.jit
def widen_fp8(bits):
    """The bytes of float8_e4m3fn as float32. In a float16's fields they are 256 times too small."""
    bits = bits.to(tl.int32)
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def load_stored(Stored, layout, page, slot, kv_head, wanted, DIM: tl.constexpr, TILE: tl.constexpr):
    """page, slot, wanted: [KEYS]. Returns [KEYS, TILE] of K or V, zero where nothing is."""
    channel = tl.arange(0, TILE)[None, :]
    mask = wanted[:, None] & (channel < DIM)
    starts = Stored + offsets_of(layout.strides, page, slot, kv_head)
    vectors = tl.load(starts[:, None] + channel, mask=mask, other=0)
    if Stored.dtype.element_ty == tl.uint8:
        scale_starts = layout.scales + offsets_of(layout.scale_strides, page, slot, kv_head)
        scale_places = scale_starts[:, None] + channel // tl.load(layout.scale_group)
        vectors = widen_fp8(vectors) * tl.load(scale_places, mask=mask, other=0.0)
    return vectors


@triton.jit
def load_keys_and_values(
    Q,  # for its dtype
    K,
    V,
    plan,
    sizes,
    owner,
    key,  # [KEYS], within the sequence
    wanted,  # [KEYS]: nothing else is read
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
):
    """Returns [KEYS, D_TILE] and [KEYS, DV_TILE]."""
    place, pages = owner.padding + key, plan.page_table + owner.sequence * sizes.pages
    page = tl.load(pages + place // sizes.page_size, mask=wanted, other=0)
    slot = place % sizes.page_size
    k = load_stored(K, plan.k_layout, page, slot, owner.kv_head, wanted, D, D_TILE)
    v = load_stored(V, plan.v_layout, page, slot, owner.kv_head, wanted, DV, DV_TILE)
    return k.to(Q.dtype.element_ty), v.to(Q.dtype.element_ty)
