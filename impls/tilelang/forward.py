"""The TileLang forward kernel.

A program owns a tile of rows and follows its walk. It loads each selected block once, whichever
rows share it, and never loads any other.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, ROWS, Config
from sparsecheck.impls.tilelang.tiles import walk_macros, walk_symbols, weights_macro


def forward_kernel(config: Config):
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, KEYS = config.wide_tiles
    shared, fragment, parallel = config.dialect
    load_rows, load_keys, find_seen, PARTS = walk_macros(config)
    into_weights = weights_macro(config)
    queries, keys, kv_heads, group, parts, tiles, steps = walk_symbols()

    @T.prim_func
    def nsa_forward(
        Q: T.Tensor((queries, kv_heads, group, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Reach: T.Tensor((queries, 2), "int32"),  # a token's first key, and how many it may see
        Places: T.Tensor((parts, ROWS, 2), "int32"),  # `walks` explains these four
        Tiles: T.Tensor((tiles, 3), "int32"),
        Lengths: T.Tensor((tiles, kv_heads), "int32"),
        Steps: T.Tensor((tiles, kv_heads, steps, 3), "int32"),
        Out: T.Tensor((queries, kv_heads, group, DV), dtype),
        Lse: T.Tensor((queries, kv_heads, group), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(tiles, kv_heads, parts, threads=config.threads(128)) as (t, kv, part):
            q = shared((ROWS, D_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            logits = fragment((ROWS, KEYS), "float32")
            weights = fragment((ROWS, KEYS), dtype)
            out = fragment((ROWS, DV_TILE), "float32")
            largest = fragment((ROWS,), "float32")
            decay = fragment((ROWS,), "float32")
            total = fragment((ROWS,), "float32")
            of_tile = fragment((ROWS,), "float32")
            member = fragment((ROWS,), "int32")
            end = fragment((ROWS,), "int32")
            seen = fragment((ROWS,), "int32")

            first = Tiles[t, 0]
            held = Tiles[t, 1]
            load_rows(q, Q, Places, part, first, held, kv)
            for r in parallel(ROWS):
                member[r] = T.min(Places[part, r, 0], held - 1)
                end[r] = Reach[first + member[r], 0] + Reach[first + member[r], 1]
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST / 2)

            for step in T.Pipelined(Lengths[t, kv] * PARTS, num_stages=config.stages()):
                load_keys(k, K, Steps, t, kv, step)
                load_keys(v, V, Steps, t, kv, step)
                find_seen(seen, member, end, Steps, t, kv, step)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                for r, j in parallel(ROWS, KEYS):
                    logits[r, j] = T.if_then_else(
                        j < seen[r], logits[r, j] * (scale * LOG2_E), LOWEST
                    )
                into_weights(logits, largest, decay, of_tile)
                T.reduce_sum(logits, of_tile, dim=1)
                for r in parallel(ROWS):
                    total[r] = total[r] * decay[r] + of_tile[r]
                for r, d in parallel(ROWS, DV_TILE):
                    out[r, d] *= decay[r]
                T.copy(logits, weights)
                T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)

            # The largest weight is 1, so only an empty row has a smaller total.
            for r, d in parallel(ROWS, DV_TILE):
                if Places[part, r, 0] < held and d < DV:
                    result = out[r, d] / T.max(total[r], 1)
                    Out[first + member[r], kv, Places[part, r, 1], d] = result
            for r in parallel(ROWS):
                if Places[part, r, 0] < held:
                    lse = (largest[r] + T.log2(total[r])) / LOG2_E
                    Lse[first + member[r], kv, Places[part, r, 1]] = lse

    return nsa_forward
