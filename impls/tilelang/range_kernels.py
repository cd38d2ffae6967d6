"""Flash attention in TileLang with every feature. `plan` explains the tables.

A tile visits only what its tokens' ranges cover, and multiplies only where some pair is seen.
No kernel uses atomics.
"""

from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, TILE, Config
from sparsecheck.impls.tilelang.score_kernels import NUMBER, mask_macro, score_macros, sees
from sparsecheck.impls.tilelang.tiles import gather_macro, tile_macros

_BY_ROWS = T.GemmWarpPolicy.FullRow


def _symbols(*names: str):
    return tuple(T.dynamic(name) for name in names)


def _parameters(config: Config) -> SimpleNamespace:
    """The types of the kernels' tensors, and the sizes that their grids need."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    stored = config.quantized_dtype or dtype
    queries, heads, keys, kv_heads = _symbols("queries", "heads", "keys", "kv_heads")
    cells, tiles, parts = _symbols("cells", "tiles", "parts")
    bias = _symbols("bias_rows", "bias_heads", "bias_columns")
    return SimpleNamespace(
        sizes=(tiles, heads, kv_heads),
        Q=T.Tensor((queries, heads, D), dtype),
        K=T.Tensor((cells, D), stored),
        V=T.Tensor((cells, DV), stored),
        Bias=T.Tensor(bias, "float32"),
        Cells=T.Tensor((keys, kv_heads), "int32"),
        Keys=T.Tensor((keys, 6), "int32"),
        Queries=T.Tensor((queries, 2), "int32"),
        Tree=T.Tensor(_symbols("tree_rows", "drafts"), "uint8"),
        Blocks=T.Tensor(_symbols("block_rows", "planes", "blocks"), "uint8"),
        Slopes=T.Tensor((T.dynamic("sequences"), heads), "float32"),
        Mod=T.Tensor(_symbols("mod_rows", "mod_heads", "mod_columns"), "float32"),
        Tiles=T.Tensor((tiles, 4), "int32"),
        KScales=T.Tensor(_symbols("k_scale_rows", "k_scale_groups"), "float32"),
        VScales=T.Tensor(_symbols("v_scale_rows", "v_scale_groups"), "float32"),
        Sinks=T.Tensor((heads,), "float32"),  # LOWEST for none
        PartOut=T.Tensor((queries, parts, DV), "float32"),  # [Hq, splits] as one axis
        PartLse=T.Tensor((queries, parts), "float32"),
        GradOut=T.Tensor((queries, heads, DV), dtype),
        Lse=T.Tensor((queries, heads), "float32"),
        Delta=T.Tensor((queries, heads), "float32"),
        GradQ=T.Tensor((queries, heads, D), dtype),
        GradK=T.Tensor((keys, kv_heads, D), dtype),
        GradV=T.Tensor((keys, kv_heads, DV), dtype),
        GradBias=T.Tensor(bias, "float32"),  # filled with zeros
    )


def _key_macros(config: Config):
    (_, _, parallel), gather = config.dialect, gather_macro(config)

    @T.macro
    def find_cells(cell, Cells, seen, key, kv):
        """-1 for a key that the tile does not see: a weight of 0 would not stop its NaN."""
        for j in parallel(TILE):
            cell[j] = T.if_then_else(seen[j] != 0, Cells[key + j, kv], -1)

    @T.macro
    def gather_scaled(tile, source, cell, Scales, scale_group):
        """Scales has a row for all cells, for each KV head or for each cell."""
        if config.quantized_dtype is None:
            gather(tile, source, cell, 0)
        else:
            for j in T.serial(TILE):  # a parallel loop is unrolled, and slow to compile
                row = T.truncmod(cell[j], Scales.shape[0])
                for d in parallel(tile.shape[1]):
                    column = T.min(T.truncdiv(d, scale_group), Scales.shape[1] - 1)
                    tile[j, d] = T.if_then_else(
                        cell[j] >= 0 and d < source.shape[1],
                        T.cast(source[cell[j], d], "float32") * Scales[row, column],
                        0,
                    )

    return find_cells, gather_scaled


def range_forward_kernel(config: Config):
    """A program owns some tokens of one query head. The splits take tiles of keys in turn."""
    dtype, DV, (D_TILE, DV_TILE, _) = config.dtype, config.value_dim, config.tiles
    shared, fragment, parallel = config.dialect
    (load, _, softmax_step), (find_cells, gather_scaled) = tile_macros(config), _key_macros(config)
    types: Any = _parameters(config)
    tiles, heads, _ = types.sizes

    @T.prim_func
    def range_forward(
        Q: types.Q,
        K: types.K,
        V: types.V,
        Bias: types.Bias,
        Cells: types.Cells,
        Keys: types.Keys,
        Queries: types.Queries,
        Tree: types.Tree,
        Blocks: types.Blocks,
        Slopes: types.Slopes,
        Mod: types.Mod,
        Tiles: types.Tiles,
        KScales: types.KScales,
        VScales: types.VScales,
        Sinks: types.Sinks,
        PartOut: types.PartOut,
        PartLse: types.PartLse,
        scale: T.float32,
        softcap: T.float32,
        has_bias: T.int32,
        mod_use: T.int32,
        group: T.int32,
        scale_group: T.int32,
        splits: T.int32,
    ):
        find_seen = mask_macro(config, Cells, Keys, Queries, Tree, Blocks, Bias, has_bias, heads)
        score, _ = score_macros(
            *(config, Keys, Queries, Slopes, Bias, Mod),
            *(scale, softcap, has_bias, mod_use),
            by_keys=False,
        )
        with T.Kernel(tiles, heads, splits, threads=2 * TILE) as (t, head, split):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            cell = shared((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")
            weights = fragment((TILE, TILE), dtype)
            out = fragment((TILE, DV_TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")
            wanted = T.alloc_local((1,), "int32")

            first = Tiles[t, 0]
            rows = Tiles[t, 1]
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            T.fill(out, 0)
            sink = T.if_then_else(split == 0, Sinks[head], LOWEST)
            for i in parallel(TILE):  # a sink is a first key, whose value is zero
                largest[i] = sink
                total[i] = T.if_then_else(sink > LOWEST, 1.0, 0.0)

            steps = T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)
            for turn in T.serial(T.truncdiv(steps - split + splits - 1, splits)):
                key = Tiles[t, 2] + (turn * splits + split) * TILE
                find_seen(seen, wanted, first, rows, head, kv, key, Tiles[t, 3] - key)
                if wanted[0] > 0:
                    find_cells(cell, Cells, seen, key, kv)
                    gather_scaled(k, K, cell, KScales, scale_group)
                    gather_scaled(v, V, cell, VScales, scale_group)
                    T.clear(logits)
                    T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                    score(logits, seen, first, head, key)
                    softmax_step(logits, largest, total, decay, of_tile)
                    for i, d in parallel(TILE, DV_TILE):
                        out[i, d] *= decay[i]
                    T.copy(logits, weights)
                    T.gemm(weights, v, out, policy=_BY_ROWS)

            # The largest weight is 1, so only an empty row has a smaller total.
            part = head * splits + split
            for i, d in parallel(TILE, DV_TILE):
                if i < rows and d < DV:
                    PartOut[first + i, part, d] = out[i, d] / T.max(total[i], 1)
            for i in parallel(TILE):
                if i < rows:
                    PartLse[first + i, part] = largest[i] + T.log2(total[i]) / LOG2_E

    return range_forward


def range_query_gradient_kernel(config: Config):
    """Walks the keys as the forward does, in one split. It also writes the bias's gradient."""
    dtype, (D_TILE, DV_TILE, _) = config.dtype, config.tiles
    shared, fragment, parallel = config.dialect
    (load, store, _), (find_cells, _) = tile_macros(config), _key_macros(config)
    gather = gather_macro(config)
    types: Any = _parameters(config)
    tiles, heads, _ = types.sizes

    @T.prim_func
    def range_query_gradient(
        Q: types.Q,
        K: types.K,
        V: types.V,
        Bias: types.Bias,
        Cells: types.Cells,
        Keys: types.Keys,
        Queries: types.Queries,
        Tree: types.Tree,
        Blocks: types.Blocks,
        Slopes: types.Slopes,
        Mod: types.Mod,
        Tiles: types.Tiles,
        GradOut: types.GradOut,
        Lse: types.Lse,
        Delta: types.Delta,
        GradQ: types.GradQ,
        GradBias: types.GradBias,
        scale: T.float32,
        softcap: T.float32,
        has_bias: T.int32,
        mod_use: T.int32,
        group: T.int32,
    ):
        find_seen = mask_macro(config, Cells, Keys, Queries, Tree, Blocks, Bias, has_bias, heads)
        _, differentiate = score_macros(
            *(config, Keys, Queries, Slopes, Bias, Mod),
            *(scale, softcap, has_bias, mod_use),
            by_keys=False,
        )
        with T.Kernel(tiles, heads, threads=2 * TILE) as (t, head):
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            cell = shared((TILE,), "int32")
            p = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            grad_products = fragment((TILE, TILE), dtype)
            grad_q = fragment((TILE, D_TILE), "float32")
            lse = fragment((TILE,), "float32")
            delta = fragment((TILE,), "float32")
            wanted = T.alloc_local((1,), "int32")

            first = Tiles[t, 0]
            rows = Tiles[t, 1]
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            load(grad_out, GradOut, first, head, rows)
            for i in parallel(TILE):
                lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
            T.fill(grad_q, 0)

            for step in T.serial(T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE)):
                key = Tiles[t, 2] + step * TILE
                find_seen(seen, wanted, first, rows, head, kv, key, Tiles[t, 3] - key)
                if wanted[0] > 0:
                    find_cells(cell, Cells, seen, key, kv)
                    gather(k, K, cell, 0)
                    gather(v, V, cell, 0)
                    T.clear(p)
                    T.gemm(q, k, p, transpose_B=True, policy=_BY_ROWS)
                    T.clear(grad_p)
                    T.gemm(grad_out, v, grad_p, transpose_B=True, policy=_BY_ROWS)
                    differentiate(p, grad_p, grad_products, lse, delta, seen, first, head, key)
                    T.gemm(grad_products, k, grad_q, policy=_BY_ROWS)
                    if has_bias != 0:
                        number = Keys[key, NUMBER]
                        for i, j in parallel(TILE, TILE):
                            if sees(seen, i, j):
                                GradBias[first + i, head, number + j] = grad_p[i, j]

            store(grad_q, scale, GradQ, first, head, rows)

    return range_query_gradient


def range_key_gradient_kernel(config: Config):
    """A program owns some keys, and walks the queries that see them in each head of the group."""
    dtype, (D_TILE, DV_TILE, _) = config.dtype, config.tiles
    shared, fragment, parallel = config.dialect
    (load, store, _), gather = tile_macros(config), gather_macro(config)
    types: Any = _parameters(config)
    tiles, heads, kv_heads = types.sizes

    @T.prim_func
    def range_key_gradient(
        Q: types.Q,
        K: types.K,
        V: types.V,
        Bias: types.Bias,
        Cells: types.Cells,
        Keys: types.Keys,
        Queries: types.Queries,
        Tree: types.Tree,
        Blocks: types.Blocks,
        Slopes: types.Slopes,
        Mod: types.Mod,
        Tiles: types.Tiles,  # of keys
        GradOut: types.GradOut,
        Lse: types.Lse,
        Delta: types.Delta,
        GradK: types.GradK,
        GradV: types.GradV,
        scale: T.float32,
        softcap: T.float32,
        has_bias: T.int32,
        mod_use: T.int32,
        group: T.int32,
    ):
        find_seen = mask_macro(config, Cells, Keys, Queries, Tree, Blocks, Bias, has_bias, heads)
        _, differentiate = score_macros(
            *(config, Keys, Queries, Slopes, Bias, Mod),
            *(scale, softcap, has_bias, mod_use),
            by_keys=True,
        )
        with T.Kernel(tiles, kv_heads, threads=2 * TILE) as (t, kv):
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            cell = shared((TILE,), "int32")
            lse = shared((TILE,), "float32")
            delta = shared((TILE,), "float32")
            p = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            rounded_p = fragment((TILE, TILE), dtype)
            grad_products = fragment((TILE, TILE), dtype)
            grad_k = fragment((TILE, D_TILE), "float32")
            grad_v = fragment((TILE, DV_TILE), "float32")
            wanted = T.alloc_local((1,), "int32")

            key = Tiles[t, 0]
            held = Tiles[t, 1]
            for j in parallel(TILE):
                cell[j] = T.if_then_else(j < held, Cells[key + j, kv], -1)
            gather(k, K, cell, 0)
            gather(v, V, cell, 0)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            for step, member in T.grid(T.ceildiv(Tiles[t, 3] - Tiles[t, 2], TILE), group):
                head = kv * group + member
                first = Tiles[t, 2] + step * TILE
                rows = Tiles[t, 3] - first
                find_seen(seen, wanted, first, rows, head, kv, key, held)
                if wanted[0] > 0:
                    load(q, Q, first, head, rows)
                    load(grad_out, GradOut, first, head, rows)
                    for i in parallel(TILE):
                        lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                        delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
                    T.clear(p)
                    T.gemm(k, q, p, transpose_B=True, policy=_BY_ROWS)
                    T.clear(grad_p)
                    T.gemm(v, grad_out, grad_p, transpose_B=True, policy=_BY_ROWS)
                    differentiate(p, grad_p, grad_products, lse, delta, seen, first, head, key)
                    T.copy(p, rounded_p)
                    T.gemm(rounded_p, grad_out, grad_v, policy=_BY_ROWS)
                    T.gemm(grad_products, q, grad_k, policy=_BY_ROWS)

            store(grad_k, scale, GradK, key, kv, held)
            store(grad_v, 1, GradV, key, kv, held)

    return range_key_gradient
