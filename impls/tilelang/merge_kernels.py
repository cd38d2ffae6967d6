"""Merge parts of attention in TileLang: a softmax over the parts, whose logits are their LSEs."""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, Config

CHANNELS = 64  # that a program merges


def merge_parts_kernel(config: Config):
    """An empty part is not read, since it may hold NaN."""
    dtype, (_, fragment, parallel) = config.dtype, config.dialect
    rows, parts, width = T.dynamic("rows"), T.dynamic("parts"), T.dynamic("width")

    @T.prim_func
    def merge_parts(
        PartOut: T.Tensor((rows, parts, width), dtype),
        PartLse: T.Tensor((rows, parts), "float32"),
        Out: T.Tensor((rows, width), dtype),
        Lse: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(rows, T.ceildiv(width, CHANNELS), threads=CHANNELS) as (row, piece):
            out = fragment((CHANNELS,), "float32")
            largest = T.alloc_local((1,), "float32")
            total = T.alloc_local((1,), "float32")

            channel = piece * CHANNELS
            largest[0] = LOWEST
            total[0] = 0
            T.fill(out, 0)
            for part in T.serial(parts):
                largest[0] = T.max(largest[0], PartLse[row, part])
            for part in T.serial(parts):
                if PartLse[row, part] > LOWEST:
                    weight = T.exp2((PartLse[row, part] - largest[0]) * LOG2_E)
                    total[0] += weight
                    for d in parallel(CHANNELS):
                        if channel + d < width:
                            out[d] += weight * T.cast(PartOut[row, part, channel + d], "float32")

            # The largest weight is 1, so only an empty row has a smaller total.
            for d in parallel(CHANNELS):
                if channel + d < width:
                    Out[row, channel + d] = out[d] / T.max(total[0], 1)
            if piece == 0:
                Lse[row] = largest[0] + T.log2(total[0]) / LOG2_E

    return merge_parts
