"""Top-k by a search for the threshold, bit by bit. It holds no row, so any length will do."""

import triton
import triton.language as tl

from sparsecheck.impls.triton.tiles import DYNAMIC


@triton.jit
def load_ranks(firsts, offset, length):
    """firsts: pointers [rows]. Returns int32 [rows, offsets] in the scores' order, and a mask."""
    inside = offset[None, :] < length[:, None]
    scores = tl.load(firsts[:, None] + offset[None, :], mask=inside, other=0.0)
    bits = scores.to(tl.float32).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), inside  # negative floats count backwards


@triton.jit(do_not_specialize=DYNAMIC)
def topk_kernel(
    Scores,  # [outputs, columns]
    Starts,  # [outputs]
    Ends,  # [outputs]
    Chosen,  # [outputs, top_k], -1 at first
    outputs,
    columns,
    top_k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Lists the chosen columns in ascending order. Among ties, the last ones win."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.maximum(tl.load(Starts + row, mask=row < outputs, other=0), 0)
    length = tl.minimum(tl.load(Ends + row, mask=row < outputs, other=0), columns) - start
    firsts, longest = Scores + row * columns + start, tl.max(length, 0)

    # The threshold rises while top_k scores still reach it. The surplus is how many more do.
    threshold = tl.full([ROWS], -(2**31), tl.int32)
    surplus = length - top_k
    bit = 31
    while (bit >= 0) & (tl.max(surplus, 0) > 0):
        trial = threshold ^ (1 << bit)  # clears the sign bit, and sets any other
        reaching = tl.full([ROWS], 0, tl.int32)
        for done in range(0, longest, COLUMNS):
            ranks, inside = load_ranks(firsts, done + tl.arange(0, COLUMNS), length)
            reaching += tl.sum((inside & (ranks >= trial[:, None])).to(tl.int32), 1)
        threshold = tl.where(reaching >= top_k, trial, threshold)
        surplus = tl.where(reaching >= top_k, reaching - top_k, surplus)
        bit -= 1

    # Any surplus that is left lies exactly on the threshold.
    listed = tl.full([ROWS], 0, tl.int32)
    for done in range(0, longest, COLUMNS):
        offset = done + tl.arange(0, COLUMNS)
        ranks, inside = load_ranks(firsts, offset, length)
        ties = (inside & (ranks == threshold[:, None])).to(tl.int32)
        is_spare = (ties != 0) & (tl.cumsum(ties, 1) <= surplus[:, None])
        taken = (inside & (ranks >= threshold[:, None]) & ~is_spare).to(tl.int32)
        slot = listed[:, None] + tl.cumsum(taken, 1) - 1
        column = start[:, None] + offset[None, :]
        tl.store(Chosen + row[:, None] * top_k + slot, column, mask=(taken != 0) & (slot < top_k))
        listed += tl.sum(taken, 1)
        surplus -= tl.sum(ties, 1)
