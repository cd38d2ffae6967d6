"""The pooled attention maps in TileLang.

exp is monotonic, so a block's largest probability follows from its largest logit and the row's
LSE. Only those are kept, and never the T × T matrix.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, Config
from sparsecheck.impls.tilelang.tiles import tile_macros

COLUMNS = 32  # key blocks that a warp pools at a time


def block_maxima_kernel(config: Config):
    """A program owns some tokens of one query head."""
    dtype, D, BLOCK = config.dtype, config.head_dim, config.block_size
    D_TILE, _, TILE = config.tiles
    shared, fragment, parallel = config.dialect
    load, _, softmax_step = tile_macros(config)
    tokens, heads, kv_heads = T.dynamic("tokens"), T.dynamic("heads"), T.dynamic("kv_heads")
    sequences, blocks = T.dynamic("sequences"), T.dynamic("blocks")
    grid = sequences, heads, T.ceildiv(blocks * BLOCK, TILE)

    @T.prim_func
    def block_maxima(
        Q: T.Tensor((tokens, heads, D), dtype),
        K: T.Tensor((tokens, kv_heads, D), dtype),
        Spans: T.Tensor((sequences, 2), "int32"),  # a sequence's first token, and its length
        Maxima: T.Tensor((tokens, heads, blocks), "float32"),  # filled with LOWEST
        Lse: T.Tensor((tokens, heads), "float32"),
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(*grid, threads=2 * TILE) as (s, head, tile):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            logits = fragment((TILE, TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")
            of_block = fragment((TILE,), "float32")

            token = tile * TILE
            first = Spans[s, 0] + token
            rows = T.min(TILE, Spans[s, 1] - token)
            furthest = T.if_then_else(rows > 0, token + rows, 0)
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            T.fill(total, 0)
            T.fill(largest, LOWEST)

            for block in T.serial(T.ceildiv(furthest, BLOCK)):
                end = T.min(furthest, (block + 1) * BLOCK)
                T.fill(of_block, LOWEST)
                for step in T.serial(T.ceildiv(end - block * BLOCK, TILE)):
                    key = block * BLOCK + step * TILE
                    load(k, K, Spans[s, 0] + key, kv, end - key)
                    T.clear(logits)
                    T.gemm(q, k, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                    for i, j in parallel(TILE, TILE):
                        logits[i, j] = T.if_then_else(
                            key + j < end and key + j <= token + i, logits[i, j] * scale, LOWEST
                        )
                    T.reduce_max(logits, of_tile, dim=1, clear=True)
                    for i in parallel(TILE):
                        of_block[i] = T.max(of_block[i], of_tile[i])
                    softmax_step(logits, largest, total, decay, of_tile)
                for i in parallel(TILE):
                    if i < rows:
                        Maxima[first + i, head, block] = of_block[i]

            for i in parallel(TILE):
                if i < rows:
                    Lse[first + i, head] = largest[i] + T.log2(total[i]) / LOG2_E

    return block_maxima


def pool_rows_kernel(config: Config):
    """A program owns one row of a map: the maximum of some (token, head) rows."""
    dtype, (_, fragment, parallel) = config.dtype, config.dialect
    rows, outputs, blocks = T.dynamic("rows"), T.dynamic("outputs"), T.dynamic("blocks")

    @T.macro
    def pool(p, Maxima, Lse, first, count, stride, column):
        T.fill(p, 0)
        for step in T.serial(count):
            row = first + step * stride
            for i, c in parallel(1, COLUMNS):
                logit = T.if_then_else(column + c < blocks, Maxima[row, column + c], LOWEST)
                p[i, c] = T.max(p[i, c], T.exp2((logit - Lse[row]) * LOG2_E))

    @T.prim_func
    def pool_rows(
        Maxima: T.Tensor((rows, blocks), "float32"),
        Lse: T.Tensor((rows,), "float32"),
        Runs: T.Tensor((outputs, 2), "int32"),  # the first row, and how many, `stride` apart
        Map: T.Tensor((outputs, blocks), dtype),
        stride: T.int32,
        normalises: T.int32,
    ):
        with T.Kernel(outputs, threads=32) as o:
            p = fragment((1, COLUMNS), "float32")
            sums = fragment((1, COLUMNS), "float32")
            total = fragment((1,), "float32")

            T.fill(sums, 0)
            for part in T.serial(normalises * T.ceildiv(blocks, COLUMNS)):
                pool(p, Maxima, Lse, Runs[o, 0], Runs[o, 1], stride, part * COLUMNS)
                for i, c in parallel(1, COLUMNS):
                    sums[i, c] += p[i, c]
            T.reduce_sum(sums, total, dim=1)
            for part in T.serial(T.ceildiv(blocks, COLUMNS)):
                pool(p, Maxima, Lse, Runs[o, 0], Runs[o, 1], stride, part * COLUMNS)
                for i, c in parallel(1, COLUMNS):
                    divisor = T.if_then_else(normalises == 1, total[i] + 1e-6, 1)
                    if part * COLUMNS + c < blocks:
                        Map[o, part * COLUMNS + c] = p[i, c] / divisor

    return pool_rows
