"""Top-k in TileLang, by radix selection.

Scores are compared as integers, since fast math flushes subnormals. Each lane counts and writes
its own columns, so there are no atomics, and ties fall the same way every time.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import Config

LANES = 64
BITS = 4  # in a digit
DIGITS = 1 << BITS


def _ordered(bits):
    """An int32 that rises with the float32 that has these bits."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def topk_kernel(config: Config):
    """A program owns a row. It finds the k-th best score digit by digit, and then collects."""
    shared, _, parallel = config.dialect
    rows, columns, slots = T.dynamic("rows"), T.dynamic("columns"), T.dynamic("slots")

    @T.macro
    def find_threshold(threshold, ties, Scores, row, start, end):
        """`ties` comes in as k, and leaves as how many scores equal to the k-th are to be taken."""
        counts = shared((DIGITS, LANES), "int32")
        totals = shared((DIGITS,), "int32")
        known = T.alloc_local((1,), "int32")  # a mask of the threshold's digits so far
        chosen = T.alloc_local((1,), "int32")

        threshold[0] = 0
        known[0] = 0
        for place in T.serial(32 // BITS):
            shift = 32 - BITS * (place + 1)
            sign = T.if_then_else(place == 0, DIGITS // 2, 0)  # this bit counts downwards
            T.fill(counts, 0)
            for step in T.serial(T.ceildiv(end - start, LANES)):
                for lane in parallel(LANES):
                    if start + step * LANES + lane < end:
                        score = _ordered(Scores[row, start + step * LANES + lane])
                        if score & known[0] == threshold[0]:
                            counts[((score >> shift) & (DIGITS - 1)) ^ sign, lane] += 1
            T.fill(totals, 0)
            for lane in T.serial(LANES):
                for digit in parallel(DIGITS):
                    totals[digit] += counts[digit, lane]

            chosen[0] = DIGITS - 1
            for _ in T.serial(DIGITS - 1):
                if totals[chosen[0]] < ties[0]:
                    ties[0] -= totals[chosen[0]]
                    chosen[0] -= 1
            threshold[0] = threshold[0] | ((chosen[0] ^ sign) << shift)
            known[0] = known[0] | ((DIGITS - 1) << shift)

    @T.prim_func
    def topk(
        Scores: T.Tensor((rows, columns), "int32"),  # the bits of float32
        Ranges: T.Tensor((rows, 2), "int32"),
        Chosen: T.Tensor((rows, slots), "int32"),  # filled with -1
    ):
        with T.Kernel(rows, threads=LANES) as row:
            found = shared((2, LANES), "int32")  # scores above the threshold, and equal to it
            slot = shared((2, LANES), "int32")  # where a lane's next one of either kind goes
            threshold = T.alloc_local((1,), "int32")
            ties = T.alloc_local((1,), "int32")

            start = Ranges[row, 0]
            end = Ranges[row, 1]
            wanted = T.min(slots, end - start)
            ties[0] = wanted
            find_threshold(threshold, ties, Scores, row, start, end)

            T.fill(found, 0)
            for step in T.serial(T.ceildiv(end - start, LANES)):
                for lane in parallel(LANES):
                    column = start + step * LANES + lane
                    if column < end:
                        score = _ordered(Scores[row, column])
                        if score >= threshold[0]:
                            found[T.if_then_else(score == threshold[0], 1, 0), lane] += 1

            # The ties go last, so those that are not needed fall off the end.
            for kind, lane in parallel(2, LANES):
                slot[kind, lane] = kind * (wanted - ties[0])
            for other in T.serial(LANES):
                for kind, lane in parallel(2, LANES):
                    slot[kind, lane] += T.if_then_else(other < lane, found[kind, other], 0)

            for step in T.serial(T.ceildiv(end - start, LANES)):
                for lane in parallel(LANES):
                    column = start + step * LANES + lane
                    if column < end:
                        score = _ordered(Scores[row, column])
                        kind = T.if_then_else(score == threshold[0], 1, 0)
                        if score >= threshold[0] and slot[kind, lane] < wanted:
                            Chosen[row, slot[kind, lane]] = column
                            slot[kind, lane] += 1

    return topk
