"""Flash attention in TileLang over one range of keys for each query. `ranges` has the tables.

A tile visits only what its tokens' ranges cover. No kernel uses atomics.
"""

from typing import Any

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, TILE, Config
from sparsecheck.impls.tilelang.tiles import tile_macros

_BY_ROWS = T.GemmWarpPolicy.FullRow


def range_symbols() -> list[Any]:
    return [T.dynamic(name) for name in ("queries", "keys", "heads", "kv_heads", "tiles")]


def range_macros(config: Config):
    _, _, parallel = config.dialect

    @T.macro
    def load_ranges(bounds, Ranges, first, rows):
        """Rows from `rows` on get an empty range."""
        for side, i in parallel(2, TILE):
            bounds[side, i] = T.if_then_else(i < rows, Ranges[first + i, side], 0)

    def sees(bounds, i, key):
        return T.And(bounds[0, i] <= key, key < bounds[1, i])

    return load_ranges, sees


def range_forward_kernel(config: Config):
    """A program owns some tokens of one query head."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, _ = config.tiles
    shared, fragment, parallel = config.dialect
    (load, _, softmax_step), (load_ranges, sees) = tile_macros(config), range_macros(config)
    queries, keys, heads, kv_heads, tiles = range_symbols()

    @T.prim_func
    def range_forward(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Ranges: T.Tensor((queries, 2), "int32"),
        Tiles: T.Tensor((tiles, 4), "int32"),
        Sinks: T.Tensor((heads,), "float32"),  # LOWEST for none
        Out: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(tiles, heads, threads=2 * TILE) as (t, head):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            bounds = shared((2, TILE), "int32")
            logits = fragment((TILE, TILE), "float32")
            weights = fragment((TILE, TILE), dtype)
            out = fragment((TILE, DV_TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")

            first = Tiles[t, 0]
            rows = Tiles[t, 1]
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            load_ranges(bounds, Ranges, first, rows)
            T.fill(out, 0)
            for i in parallel(TILE):  # a sink is a first key, whose value is zero
                largest[i] = Sinks[head]
                total[i] = T.if_then_else(Sinks[head] > LOWEST, 1.0, 0.0)

            for step in T.serial(T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)):
                key = Tiles[t, 2] + step * TILE
                load(k, K, key, kv, Tiles[t, 3] - key)
                load(v, V, key, kv, Tiles[t, 3] - key)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                for i, j in parallel(TILE, TILE):
                    logits[i, j] = T.if_then_else(
                        sees(bounds, i, key + j), logits[i, j] * scale, LOWEST
                    )
                softmax_step(logits, largest, total, decay, of_tile)
                for i, d in parallel(TILE, DV_TILE):
                    out[i, d] *= decay[i]
                T.copy(logits, weights)
                T.gemm(weights, v, out, policy=_BY_ROWS)

            # The largest weight is 1, so only an empty row has a smaller total.
            for i, d in parallel(TILE, DV_TILE):
                if i < rows and d < DV:
                    Out[first + i, head, d] = out[i, d] / T.max(total[i], 1)
            for i in parallel(TILE):
                if i < rows:
                    Lse[first + i, head] = largest[i] + T.log2(total[i]) / LOG2_E

    return range_forward


def range_query_gradient_kernel(config: Config):
    """Walks the keys as the forward does."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, _ = config.tiles
    shared, fragment, parallel = config.dialect
    (load, store, _), (load_ranges, sees) = tile_macros(config), range_macros(config)
    queries, keys, heads, kv_heads, tiles = range_symbols()

    @T.prim_func
    def range_query_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Ranges: T.Tensor((queries, 2), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        Tiles: T.Tensor((tiles, 4), "int32"),
        GradQ: T.Tensor((queries, heads, D), dtype),
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(tiles, heads, threads=2 * TILE) as (t, head):
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            bounds = shared((2, TILE), "int32")
            logits = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            grad_logits = fragment((TILE, TILE), dtype)
            grad_q = fragment((TILE, D_TILE), "float32")
            lse = fragment((TILE,), "float32")
            delta = fragment((TILE,), "float32")

            first = Tiles[t, 0]
            rows = Tiles[t, 1]
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            load(grad_out, GradOut, first, head, rows)
            load_ranges(bounds, Ranges, first, rows)
            for i in parallel(TILE):
                lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
            T.fill(grad_q, 0)

            for step in T.serial(T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)):
                key = Tiles[t, 2] + step * TILE
                load(k, K, key, kv, Tiles[t, 3] - key)
                load(v, V, key, kv, Tiles[t, 3] - key)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                T.clear(grad_p)
                T.gemm(grad_out, v, grad_p, transpose_B=True, policy=_BY_ROWS)
                for i, j in parallel(TILE, TILE):
                    p = T.exp2((logits[i, j] * scale - lse[i]) * LOG2_E)
                    grad_p[i, j] = T.if_then_else(
                        sees(bounds, i, key + j), p * (grad_p[i, j] - delta[i]), 0
                    )
                T.copy(grad_p, grad_logits)
                T.gemm(grad_logits, k, grad_q, policy=_BY_ROWS)

            store(grad_q, scale, GradQ, first, head, rows)

    return range_query_gradient


def range_key_gradient_kernel(config: Config):
    """A program owns some keys, and walks the queries that see them in each head of the group."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, _ = config.tiles
    shared, fragment, parallel = config.dialect
    (load, store, _), (load_ranges, sees) = tile_macros(config), range_macros(config)
    queries, keys, heads, kv_heads, tiles = range_symbols()

    @T.prim_func
    def range_key_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Ranges: T.Tensor((queries, 2), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        Tiles: T.Tensor((tiles, 4), "int32"),  # of keys
        GradK: T.Tensor((keys, kv_heads, D), dtype),
        GradV: T.Tensor((keys, kv_heads, DV), dtype),
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(tiles, kv_heads, threads=2 * TILE) as (t, kv):
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            bounds = shared((2, TILE), "int32")
            lse = shared((TILE,), "float32")
            delta = shared((TILE,), "float32")
            p = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            rounded_p = fragment((TILE, TILE), dtype)
            grad_logits = fragment((TILE, TILE), dtype)
            grad_k = fragment((TILE, D_TILE), "float32")
            grad_v = fragment((TILE, DV_TILE), "float32")

            key = Tiles[t, 0]
            held = Tiles[t, 1]
            load(k, K, key, kv, held)
            load(v, V, key, kv, held)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            for visit in T.serial(group * T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)):
                head = kv * group + T.truncmod(visit, group)
                first = Tiles[t, 2] + T.truncdiv(visit, group) * TILE
                rows = Tiles[t, 3] - first
                load(q, Q, first, head, rows)
                load(grad_out, GradOut, first, head, rows)
                load_ranges(bounds, Ranges, first, rows)
                for i in parallel(TILE):
                    lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                    delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
                T.clear(p)
                T.gemm(k, q, p, transpose_B=True, policy=_BY_ROWS)
                T.clear(grad_p)
                T.gemm(v, grad_out, grad_p, transpose_B=True, policy=_BY_ROWS)
                for j, i in parallel(TILE, TILE):
                    # Both are masked: a key that no query sees may hold NaN.
                    is_seen = sees(bounds, i, key + j)
                    p[j, i] = T.if_then_else(
                        is_seen, T.exp2((p[j, i] * scale - lse[i]) * LOG2_E), 0
                    )
                    grad_p[j, i] = T.if_then_else(is_seen, p[j, i] * (grad_p[j, i] - delta[i]), 0)
                T.copy(p, rounded_p)
                T.gemm(rounded_p, grad_out, grad_v, policy=_BY_ROWS)
                T.copy(grad_p, grad_logits)
                T.gemm(grad_logits, q, grad_k, policy=_BY_ROWS)

            store(grad_k, scale, GradK, key, kv, held)
            store(grad_v, 1, GradV, key, kv, held)

    return range_key_gradient
