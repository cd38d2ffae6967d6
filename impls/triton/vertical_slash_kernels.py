"""Vertical-and-slash attention: one kernel covers the diagonals with key tiles, and one attends.

A *band* is one block of query tokens in one head. Its key tiles are a block long, start anywhere
and never overlap.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC, attend, load_vectors, store_softmax


@triton.jit(do_not_specialize=DYNAMIC)
def cover_kernel(
    Starts,  # [bands, diagonals]: the first key of each tile
    Counts,  # [bands]: how many tiles there are
    Diagonals,  # [batch, Hq, diagonals], from the largest to the smallest
    outputs,  # bands in all
    blocks,  # bands in one head
    diagonals,
    block_size,
    BANDS: tl.constexpr,
):
    """Each lane follows one band."""
    band = tl.program_id(0).to(tl.int64) * BANDS + tl.arange(0, BANDS)
    present, band_end = band < outputs, (band % blocks + 1).to(tl.int32) * block_size
    reach = tl.full([BANDS], 0, tl.int32)  # the end of the last tile
    count = tl.full([BANDS], 0, tl.int32)
    for slot in range(diagonals):
        diagonal = tl.load(Diagonals + band // blocks * diagonals + slot, mask=present, other=0)
        end = tl.maximum(band_end - diagonal, block_size)
        adds = present & (diagonal < band_end) & (end > reach)
        start = tl.maximum(end - block_size, reach)
        tl.store(Starts + band * diagonals + count, start, mask=adds)
        reach = tl.where(adds, start + block_size, reach)
        count += adds.to(tl.int32)
    tl.store(Counts + band, count, mask=present)


@triton.jit
def is_covered(key, starts, count, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    """Whether each key lies in one of a band's tiles."""
    covered = tl.full([KEYS], 0, tl.int32)
    for first_tile in range(0, count, KEYS):
        tile = first_tile + tl.arange(0, KEYS)
        offset = key[:, None] - tl.load(starts + tile, mask=tile < count, other=-BLOCK)[None, :]
        covered |= tl.max(((offset >= 0) & (offset < BLOCK)).to(tl.int32), 1)
    return covered != 0


@triton.jit(do_not_specialize=DYNAMIC)
def vertical_slash_kernel(
    Q,  # [batch, length, Hq, D]
    K,  # [batch, length, Hkv, D]
    V,  # [batch, length, Hkv, DV]
    Out,  # [batch, length, Hq, DV]
    Lse,  # [batch, length, Hq]
    Starts,
    Counts,
    Columns,  # [batch, Hq, columns]
    scale,
    kv_heads,
    group,
    length,
    blocks,
    columns,
    diagonals,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program owns some tokens of a band. It walks the tiles, then gathers the other columns."""
    band, block = tl.program_id(0).to(tl.int64), tl.program_id(0) % blocks
    plane, heads = band // blocks, kv_heads * group
    origin, head = plane // heads * length, plane % heads
    token = block * BLOCK + tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    band_end = tl.minimum((block + 1) * BLOCK, length)
    present, row_index = token < band_end, (origin + token) * heads + head
    q = load_vectors(Q, row_index, present, D, D_TILE)
    starts, count = Starts + band * diagonals, tl.load(Counts + band)

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(count * PARTS):
        start = tl.load(starts + step // PARTS)
        key = start + step % PARTS * KEYS + tl.arange(0, KEYS)
        live = key < tl.minimum(start + BLOCK, band_end)
        key_index = (origin + key) * kv_heads + head // group
        k = load_vectors(K, key_index, live, D, D_TILE)
        v = load_vectors(V, key_index, live, DV, DV_TILE)
        in_tile = live[None, :] & (key[None, :] <= token[:, None])
        largest, total, out = attend(q, k, v, in_tile, scale, largest, total, out)

    for first_slot in range(0, columns, KEYS):
        slot = first_slot + tl.arange(0, KEYS)
        key = tl.load(Columns + plane * columns + slot, mask=slot < columns, other=-1)
        live = (key >= 0) & (key < band_end) & ~is_covered(key, starts, count, BLOCK, KEYS)
        key_index = (origin + key) * kv_heads + head // group
        k = load_vectors(K, key_index, live, D, D_TILE)
        v = load_vectors(V, key_index, live, DV, DV_TILE)
        in_column = live[None, :] & (key[None, :] <= token[:, None])
        largest, total, out = attend(q, k, v, in_column, scale, largest, total, out)

    store_softmax(Out, Lse, row_index, present, largest, total, out, DV, DV_TILE)
