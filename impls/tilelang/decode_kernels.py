"""Split-KV decoding in TileLang: the splits take steps in turn, and a merge joins them.

`cell_kernels` explains the lists of cells. Device memory bounds it, so all that counts is to keep
enough loads in flight.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.cell_kernels import cell_macro
from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, LOWEST, Config
from sparsecheck.impls.tilelang.tiles import weights_macro

_BY_COLUMNS = T.GemmWarpPolicy.FullCol


def decoding_tiles(config: Config) -> list[int]:
    """As `Config.wide_tiles`, with 8 columns for each of four warps."""
    return [max(32, size) for size in config.wide_tiles]


def split_kernel(config: Config):
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, KEYS = decoding_tiles(config)
    shared, fragment, parallel = config.dialect
    load_cells, into_weights = cell_macro(config), weights_macro(config)
    lists, group, cells = T.dynamic("lists"), T.dynamic("group"), T.dynamic("cells")
    steps, splits = T.dynamic("steps"), T.dynamic("splits")

    @T.prim_func
    def decode_split(
        Q: T.Tensor((lists, group, D), dtype),
        K: T.Tensor((cells, D), dtype),
        V: T.Tensor((cells, DV), dtype),
        Cells: T.Tensor((lists, steps, KEYS), "int32"),
        Steps: T.Tensor((lists,), "int32"),
        PartOut: T.Tensor((splits, lists, group, DV), "float32"),
        PartLse: T.Tensor((splits, lists, group), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(lists, splits, T.ceildiv(group, HEADS), threads=config.threads(128)) as (
            owner,
            split,
            z,
        ):
            q = shared((HEADS, D_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            weights = shared((HEADS, KEYS), dtype)
            cell = fragment((KEYS,), "int32")
            logits = fragment((HEADS, KEYS), "float32")
            sums = fragment((HEADS, KEYS), "float32")  # summing across warps can wait for the end
            out = fragment((HEADS, DV_TILE), "float32")
            largest = fragment((HEADS,), "float32")
            total = fragment((HEADS,), "float32")
            decay = fragment((HEADS,), "float32")
            of_tile = fragment((HEADS,), "float32")

            head = z * HEADS
            for h, d in parallel(HEADS, D_TILE):
                q[h, d] = T.if_then_else(d < D, Q[owner, T.min(head + h, group - 1), d], 0)
            T.fill(out, 0)
            T.fill(sums, 0)
            T.fill(largest, LOWEST / 2)

            turns = T.truncdiv(Steps[owner] - split + splits - 1, splits)
            for turn in T.Pipelined(turns, num_stages=config.stages(2)):
                load_cells(k, K, Cells, owner, turn * splits + split, 0)
                load_cells(v, V, Cells, owner, turn * splits + split, 0)
                for j in parallel(KEYS):
                    cell[j] = Cells[owner, turn * splits + split, j]
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_COLUMNS)
                for h, j in parallel(HEADS, KEYS):
                    logits[h, j] = T.if_then_else(
                        cell[j] >= 0, logits[h, j] * (scale * LOG2_E), LOWEST
                    )
                into_weights(logits, largest, decay, of_tile)
                for h, j in parallel(HEADS, KEYS):
                    sums[h, j] = sums[h, j] * decay[h] + logits[h, j]
                for h, d in parallel(HEADS, DV_TILE):
                    out[h, d] *= decay[h]
                T.copy(logits, weights)
                T.gemm(weights, v, out, policy=_BY_COLUMNS)

            T.reduce_sum(sums, total, dim=1)
            for h, d in parallel(HEADS, DV_TILE):
                if head + h < group and d < DV:
                    PartOut[split, owner, head + h, d] = out[h, d] / T.max(total[h], 1)
            for h in parallel(HEADS):
                if head + h < group:
                    PartLse[split, owner, head + h] = (largest[h] + T.log2(total[h])) / LOG2_E

    return decode_split


def merge_kernel(config: Config):
    """A softmax over the splits, whose logits are their LSEs. An empty one has -inf."""
    dtype, DV, DV_TILE = config.dtype, config.value_dim, max(32, config.tiles[1])
    _, fragment, parallel = config.dialect
    rows, splits = T.dynamic("rows"), T.dynamic("splits")

    @T.prim_func
    def decode_merge(
        PartOut: T.Tensor((splits, rows, DV), "float32"),
        PartLse: T.Tensor((splits, rows), "float32"),
        Out: T.Tensor((rows, DV), dtype),
        Lse: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(rows, threads=32) as row:
            out = fragment((DV_TILE,), "float32")
            largest = T.alloc_local((1,), "float32")
            total = T.alloc_local((1,), "float32")

            largest[0] = LOWEST
            total[0] = 0
            T.fill(out, 0)
            for split in T.serial(splits):
                largest[0] = T.max(largest[0], PartLse[split, row])
            for split in T.serial(splits):
                weight = T.exp2((PartLse[split, row] - largest[0]) * LOG2_E)
                total[0] += weight
                for d in parallel(DV_TILE):
                    out[d] += weight * T.if_then_else(d < DV, PartOut[split, row, d], 0)
            for d in parallel(DV_TILE):
                if d < DV:
                    Out[row, d] = out[d] / T.max(total[0], 1)
            Lse[row] = largest[0] + T.log2(total[0]) / LOG2_E

    return decode_merge
