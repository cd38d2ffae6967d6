"""NSA's compression in TileLang: the means of blocks, and how much attention each one draws."""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, TILE, Config
from sparsecheck.impls.tilelang.tiles import tile_macros

CHANNELS = 128  # that a program averages


def block_means_kernel(config: Config):
    """The channels of all heads are one axis."""
    dtype, (_, fragment, parallel) = config.dtype, config.dialect
    keys, blocks, width = T.dynamic("keys"), T.dynamic("blocks"), T.dynamic("width")

    @T.prim_func
    def block_means(
        X: T.Tensor((keys, width), dtype),
        Spans: T.Tensor((blocks, 2), "int32"),  # a block's first key, and how many it holds
        Means: T.Tensor((blocks, width), dtype),
    ):
        with T.Kernel(blocks, T.ceildiv(width, CHANNELS), threads=CHANNELS) as (block, part):
            sums = fragment((CHANNELS,), "float32")

            channel = part * CHANNELS
            T.fill(sums, 0)
            for j in T.serial(Spans[block, 1]):
                for d in parallel(CHANNELS):
                    if channel + d < width:
                        sums[d] += T.cast(X[Spans[block, 0] + j, channel + d], "float32")
            for d in parallel(CHANNELS):
                if channel + d < width:
                    Means[block, channel + d] = sums[d] / T.cast(Spans[block, 1], "float32")

    return block_means


def importance_kernel(config: Config):
    """A program owns some tokens, and sums their probabilities over the heads of one group."""
    dtype, D, (D_TILE, _, _) = config.dtype, config.head_dim, config.tiles
    shared, fragment, parallel = config.dialect
    load, _, _ = tile_macros(config)
    names = "queries", "keys", "heads", "kv_heads", "tiles", "blocks"
    queries, keys, heads, kv_heads, tiles, blocks = (T.dynamic(name) for name in names)

    @T.prim_func
    def block_importance(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),  # compressed
        Ranges: T.Tensor((queries, 2), "int32"),  # each starts at its sequence's first block
        Tiles: T.Tensor((tiles, 4), "int32"),
        Lse: T.Tensor((queries, heads), "float32"),
        Importance: T.Tensor((queries, kv_heads, blocks), "float32"),  # filled with zeros
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(tiles, kv_heads, threads=2 * TILE) as (t, kv):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            bounds = shared((2, TILE), "int32")
            lse = shared((TILE,), "float32")
            logits = fragment((TILE, TILE), "float32")
            sums = fragment((TILE, TILE), "float32")

            first = Tiles[t, 0]
            rows = Tiles[t, 1]
            for side, i in parallel(2, TILE):
                bounds[side, i] = T.if_then_else(i < rows, Ranges[first + i, side], 0)
            for step in T.serial(T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)):
                key = Tiles[t, 2] + step * TILE
                load(k, K, key, kv, Tiles[t, 3] - key)
                T.fill(sums, 0)
                for member in T.serial(group):
                    head = kv * group + member
                    load(q, Q, first, head, rows)
                    for i in parallel(TILE):
                        lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                    T.clear(logits)
                    T.gemm(q, k, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                    for i, j in parallel(TILE, TILE):
                        sums[i, j] += T.exp2((logits[i, j] * scale - lse[i]) * LOG2_E)
                for i, j in parallel(TILE, TILE):
                    if bounds[0, i] <= key + j and key + j < bounds[1, i]:
                        Importance[first + i, kv, step * TILE + j] = sums[i, j]

    return block_importance
