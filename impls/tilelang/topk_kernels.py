"""Top-k in TileLang, by radix selection.

Scores are compared as integers, since fast math flushes subnormals. Each lane counts and writes
its own columns, so there are no atomics, and ties fall the same way every time.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import Config

LANES = 64
BITS = 4  # in a digit
DIGITS = 1 << BITS


def _selection_macros(config: Config):
    shared, fragment, parallel = config.dialect

    @T.macro
    def load_scores(score, Scores, row, column, end):
        """As int32s that rise with the floats. Lanes past the end repeat the last score."""
        for lane in parallel(LANES):
            bits = Scores[row, T.min(column + lane, end - 1)]
            score[lane] = bits ^ ((bits >> 31) & 0x7FFFFFFF)

    @T.macro
    def find_threshold(threshold, ties, score, Scores, row, start, end):
        """`ties` comes in as k, and leaves as how many scores equal to the k-th are to be taken."""
        counts = shared((LANES, DIGITS), "int32")
        totals = shared((DIGITS,), "int32")
        digit_of = fragment((LANES,), "int32")
        prefix = fragment((LANES,), "int32")
        known = T.alloc_local((1,), "int32")  # a mask of the threshold's digits so far
        chosen = T.alloc_local((1,), "int32")

        threshold[0] = 0
        known[0] = 0
        for place in T.serial(32 // BITS):
            shift = 32 - BITS * (place + 1)
            sign = T.if_then_else(place == 0, DIGITS // 2, 0)  # this bit counts downwards
            T.fill(counts, 0)
            for step in T.serial(T.ceildiv(end - start, LANES)):
                column = start + step * LANES
                load_scores(score, Scores, row, column, end)
                # Storing these hides their bit operations from the compiler's slow proofs.
                for lane in parallel(LANES):
                    digit_of[lane] = ((score[lane] >> shift) & (DIGITS - 1)) ^ sign
                    prefix[lane] = score[lane] & known[0]
                for lane in parallel(LANES):
                    if column + lane < end and prefix[lane] == threshold[0]:
                        counts[lane, digit_of[lane]] += 1
            T.fill(totals, 0)
            for lane in T.serial(LANES):
                for digit in parallel(DIGITS):
                    totals[digit] += counts[lane, digit]

            chosen[0] = DIGITS - 1
            for _ in T.serial(DIGITS - 1):
                if totals[chosen[0]] < ties[0]:
                    ties[0] -= totals[chosen[0]]
                    chosen[0] -= 1
            threshold[0] = threshold[0] | ((chosen[0] ^ sign) << shift)
            known[0] = known[0] | ((DIGITS - 1) << shift)

    return load_scores, find_threshold


def topk_kernel(config: Config):
    """A program owns a row. It finds the k-th best score digit by digit, and then collects."""
    shared, fragment, parallel = config.dialect
    load_scores, find_threshold = _selection_macros(config)
    rows, columns, slots = T.dynamic("rows"), T.dynamic("columns"), T.dynamic("slots")

    @T.prim_func
    def topk(
        Scores: T.Tensor((rows, columns), "int32"),  # the bits of float32
        Ranges: T.Tensor((rows, 2), "int32"),
        Chosen: T.Tensor((rows, slots), "int32"),  # filled with -1
    ):
        with T.Kernel(rows, threads=LANES) as row:
            found = shared((LANES,), "int32")
            score = fragment((LANES,), "int32")
            count = fragment((LANES,), "int32")
            slot = fragment((LANES,), "int32")  # where a lane's next column goes
            threshold = T.alloc_local((1,), "int32")
            ties = T.alloc_local((1,), "int32")

            start = Ranges[row, 0]
            end = Ranges[row, 1]
            wanted = T.min(slots, end - start)
            ties[0] = wanted
            find_threshold(threshold, ties, score, Scores, row, start, end)

            # The ties go last, so those that are not needed fall off the end.
            for takes_ties in T.serial(2):
                is_taken = _taker(score, threshold, takes_ties, end)
                T.fill(count, 0)
                for step in T.serial(T.ceildiv(end - start, LANES)):
                    column = start + step * LANES
                    load_scores(score, Scores, row, column, end)
                    for lane in parallel(LANES):
                        count[lane] += T.if_then_else(is_taken(column, lane), 1, 0)
                for lane in parallel(LANES):
                    found[lane] = count[lane]
                    slot[lane] = takes_ties * (wanted - ties[0])
                for other in T.serial(LANES):
                    for lane in parallel(LANES):
                        slot[lane] += T.if_then_else(other < lane, found[other], 0)
                for step in T.serial(T.ceildiv(end - start, LANES)):
                    column = start + step * LANES
                    load_scores(score, Scores, row, column, end)
                    for lane in parallel(LANES):
                        if is_taken(column, lane) and slot[lane] < wanted:
                            Chosen[row, slot[lane]] = column + lane
                            slot[lane] += 1

    return topk


def _taker(score, threshold, takes_ties, end):
    """Whether a lane's score is above the threshold, or with `takes_ties` equal to it."""

    def is_taken(column, lane):
        is_above, is_tied = score[lane] > threshold[0], score[lane] == threshold[0]
        return T.And(column + lane < end, T.if_then_else(takes_ties == 1, is_tied, is_above))

    return is_taken
