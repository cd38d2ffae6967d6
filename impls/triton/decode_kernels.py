"""Split-KV decoding in Triton: each split attends its share of the slots, and a merge joins them.

A padded cache is a paged one with a single page for each sequence.
"""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC, load_vectors, softmax_step, store_vectors

SLOTS = tl.constexpr(128)  # listed at a time


@triton.jit(do_not_specialize=DYNAMIC)
def split_kernel(
    Q,  # [batch, Hq, D]
    K,  # [pages, page size, Hkv, D]
    V,  # [pages, page size, Hkv, DV]
    Lengths,  # [batch]
    Selection,  # [batch, Hkv, width]: block ids, or a flag for each block
    Listed,  # likewise: each split's blocks that hold keys, from its first slot on
    Table,  # [batch, pages]
    PartOut,  # [batch, Hq, splits, DV]
    PartLse,  # [batch, Hq, splits]
    scale,
    kv_heads,
    group,
    width,
    splits,
    page_size,
    pages,
    left_padded,
    is_mask,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    owner, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    sequence, kv_head = owner // kv_heads, owner % kv_heads
    member = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    present, row_index = member < group, owner * group + member
    q = load_vectors(Q, row_index, present, D, D_TILE)
    length = tl.load(Lengths + sequence)
    first = left_padded * (pages * page_size - length)
    end = first + length

    # A loop that skips slots cannot load ahead, so the live ones are listed first.
    done, last_slot, count = split * width // splits, (split + 1) * width // splits, 0
    listed = Listed + owner * width + done
    while done < last_slot:
        slot = done + tl.arange(0, SLOTS)
        entry = tl.load(Selection + owner * width + slot, mask=slot < last_slot, other=0)
        ids = tl.where(is_mask == 0, entry, tl.where(entry != 0, slot, -1))
        holds = (slot < last_slot) & (ids >= first // BLOCK) & (ids < (end + BLOCK - 1) // BLOCK)
        tl.store(listed + count + tl.cumsum(holds.to(tl.int32), 0) - 1, ids, mask=holds)
        count += tl.sum(holds.to(tl.int32), 0)
        done += SLOTS
    tl.debug_barrier()

    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    for step in range(count * PARTS):
        block = tl.load(listed + step // PARTS)
        place = block * BLOCK + step % PARTS * KEYS + tl.arange(0, KEYS)
        live = (place >= first) & (place < tl.minimum(end, (block + 1) * BLOCK))
        page = tl.load(Table + sequence * pages + place // page_size, mask=live, other=0)
        key_index = (page.to(tl.int64) * page_size + place % page_size) * kv_heads + kv_head
        k = load_vectors(K, key_index, live, D, D_TILE)
        v = load_vectors(V, key_index, live, DV, DV_TILE)
        logits = tl.where(live[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        weights, decay, largest, total = softmax_step(logits, largest, total)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])

    total = tl.maximum(total, 1.0)  # an empty split gives out = 0 and LSE = -inf
    store_vectors(PartOut, row_index * splits + split, present, out / total[:, None], DV, DV_TILE)
    tl.store(PartLse + row_index * splits + split, largest + tl.log(total), mask=present)


@triton.jit(do_not_specialize=DYNAMIC)
def merge_kernel(
    PartOut,
    PartLse,
    Out,  # [batch, Hq, DV]
    Lse,  # [batch, Hq]
    outputs,  # batch × Hq
    splits,
    DV: tl.constexpr,
    DV_TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A softmax over the splits, whose logits are their LSEs."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < outputs
    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    out = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    split = 0
    while split < splits:
        part_lse = tl.load(PartLse + row * splits + split, mask=present, other=0.0)
        is_filled = present & (part_lse > float("-inf"))  # an empty part's out may hold NaN
        part = load_vectors(PartOut, row * splits + split, is_filled, DV, DV_TILE)
        weight, decay, largest, total = softmax_step(part_lse[:, None], largest, total)
        out = out * decay[:, None] + weight * part
        split += 1

    total = tl.maximum(total, 1.0)
    store_vectors(Out, row, present, out / total[:, None], DV, DV_TILE)
    tl.store(Lse + row, largest + tl.log(total), mask=present)
