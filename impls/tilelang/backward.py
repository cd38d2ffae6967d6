"""The TileLang backward kernels. Neither uses atomics, so results repeat bit for bit.

Delta is dO · out, less the gradient of the LSE. Other tensors are as in `forward`.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, ROWS, Config
from sparsecheck.impls.tilelang.tiles import walk_macros, walk_symbols

_BY_ROWS = T.GemmWarpPolicy.FullRow


def query_gradient_kernel(config: Config):
    """Follows the same walk as the forward."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, KEYS = config.wide_tiles
    shared, fragment, parallel = config.dialect
    load_rows, load_keys, find_seen, PARTS = walk_macros(config)
    queries, keys, kv_heads, group, parts, tiles, steps = walk_symbols()

    @T.prim_func
    def nsa_query_gradient(
        Q: T.Tensor((queries, kv_heads, group, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        GradOut: T.Tensor((queries, kv_heads, group, DV), dtype),
        Lse: T.Tensor((queries, kv_heads, group), "float32"),
        Delta: T.Tensor((queries, kv_heads, group), "float32"),
        Reach: T.Tensor((queries, 2), "int32"),
        Places: T.Tensor((parts, ROWS, 2), "int32"),
        Tiles: T.Tensor((tiles, 3), "int32"),
        Lengths: T.Tensor((tiles, kv_heads), "int32"),
        Steps: T.Tensor((tiles, kv_heads, steps, 3), "int32"),
        GradQ: T.Tensor((queries, kv_heads, group, D), dtype),
        scale: T.float32,
    ):
        with T.Kernel(tiles, kv_heads, parts, threads=config.threads(128)) as (t, kv, part):
            q = shared((ROWS, D_TILE), dtype)
            grad_out = shared((ROWS, DV_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            logits = fragment((ROWS, KEYS), "float32")
            grad_p = fragment((ROWS, KEYS), "float32")
            grad_logits = fragment((ROWS, KEYS), dtype)
            grad_q = fragment((ROWS, D_TILE), "float32")
            lse = fragment((ROWS,), "float32")
            delta = fragment((ROWS,), "float32")
            member = fragment((ROWS,), "int32")
            end = fragment((ROWS,), "int32")
            seen = fragment((ROWS,), "int32")

            first = Tiles[t, 0]
            held = Tiles[t, 1]
            load_rows(q, Q, Places, part, first, held, kv)
            load_rows(grad_out, GradOut, Places, part, first, held, kv)
            for r in parallel(ROWS):
                member[r] = T.min(Places[part, r, 0], held - 1)
                end[r] = Reach[first + member[r], 0] + Reach[first + member[r], 1]
                lse[r] = Lse[first + member[r], kv, Places[part, r, 1]]
                delta[r] = Delta[first + member[r], kv, Places[part, r, 1]]
            T.fill(grad_q, 0)

            for step in T.Pipelined(Lengths[t, kv] * PARTS, num_stages=config.stages()):
                load_keys(k, K, Steps, t, kv, step)
                load_keys(v, V, Steps, t, kv, step)
                find_seen(seen, member, end, Steps, t, kv, step)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                T.clear(grad_p)
                T.gemm(grad_out, v, grad_p, transpose_B=True, policy=_BY_ROWS)
                for r, j in parallel(ROWS, KEYS):
                    log_p = T.if_then_else(j < seen[r], logits[r, j] * scale - lse[r], LOWEST)
                    grad_p[r, j] = T.exp2(log_p * LOG2_E) * (grad_p[r, j] - delta[r])
                T.copy(grad_p, grad_logits)
                T.gemm(grad_logits, k, grad_q, policy=_BY_ROWS)

            for r, d in parallel(ROWS, D_TILE):
                if Places[part, r, 0] < held and d < D:
                    GradQ[first + member[r], kv, Places[part, r, 1], d] = grad_q[r, d] * scale

    return nsa_query_gradient


def key_gradient_kernel(config: Config):
    """A program owns some keys of one block, and gathers the rows of one piece of its readers.

    Tokens and heads are one axis here: dynamic strides slow the compiler down.
    """
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, KEYS = config.wide_tiles
    GATHER = config.gathered_rows
    shared, fragment, parallel = config.dialect
    rows, keys, kv_heads = T.dynamic("rows"), T.dynamic("keys"), T.dynamic("kv_heads")
    parts, pieces, readers = T.dynamic("parts"), T.dynamic("pieces"), T.dynamic("readers")

    def gathering(Readers, Places, first, count, tile_tokens):
        """Past the end of the list a tile repeats the last reader, which then sees no key."""

        def reader(part, step, r):
            return first + T.min(step * tile_tokens + Places[part, r, 0], count - 1)

        return reader, lambda part, step, r: Readers[reader(part, step, r), 0] + Places[part, r, 1]

    @T.prim_func
    def nsa_key_gradient(
        Q: T.Tensor((rows, D), dtype),
        GradOut: T.Tensor((rows, DV), dtype),
        Lse: T.Tensor((rows,), "float32"),
        Delta: T.Tensor((rows,), "float32"),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Places: T.Tensor((parts, GATHER, 2), "int32"),
        Readers: T.Tensor((readers, 2), "int32"),  # `readers` explains these two
        Pieces: T.Tensor((pieces, 5), "int32"),
        PartK: T.Tensor((pieces, BLOCK, D), "float32"),
        PartV: T.Tensor((pieces, BLOCK, DV), "float32"),
        scale: T.float32,
        tile_tokens: T.int32,
    ):
        with T.Kernel(pieces, T.ceildiv(BLOCK, KEYS), threads=2 * KEYS) as (piece, cut):
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            q = shared((GATHER, D_TILE), dtype)
            grad_out = shared((GATHER, DV_TILE), dtype)
            lse = shared((GATHER,), "float32")
            delta = shared((GATHER,), "float32")
            end = shared((GATHER,), "int32")
            member = fragment((GATHER,), "int32")
            seen = fragment((GATHER,), "int32")  # how many of this tile's keys a row sees
            p = fragment((KEYS, GATHER), "float32")
            grad_p = fragment((KEYS, GATHER), "float32")
            rounded_p = fragment((KEYS, GATHER), dtype)
            grad_logits = fragment((KEYS, GATHER), dtype)
            grad_k = fragment((KEYS, D_TILE), "float32")
            grad_v = fragment((KEYS, DV_TILE), "float32")

            kv = Pieces[piece, 0]
            key = Pieces[piece, 1] + cut * KEYS
            left = Pieces[piece, 2] - cut * KEYS
            first = Pieces[piece, 3]
            count = Pieces[piece, 4]
            reader, row = gathering(Readers, Places, first, count, tile_tokens)
            for j, d in parallel(KEYS, D_TILE):
                k[j, d] = T.if_then_else(j < left and d < D, K[key + j, kv, d], 0)
            for j, d in parallel(KEYS, DV_TILE):
                v[j, d] = T.if_then_else(j < left and d < DV, V[key + j, kv, d], 0)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            steps = T.truncdiv(count + tile_tokens - 1, tile_tokens)
            for part in T.serial(parts):
                for r in parallel(GATHER):
                    member[r] = Places[part, r, 0]
                for step in T.Pipelined(steps, num_stages=config.stages()):
                    for r, d in parallel(GATHER, D_TILE):
                        q[r, d] = T.if_then_else(d < D, Q[row(part, step, r), d], 0)
                    for r, d in parallel(GATHER, DV_TILE):
                        grad_out[r, d] = T.if_then_else(d < DV, GradOut[row(part, step, r), d], 0)
                    for r in parallel(GATHER):
                        lse[r] = Lse[row(part, step, r)]
                        delta[r] = Delta[row(part, step, r)]
                        end[r] = Readers[reader(part, step, r), 1]

                    T.clear(p)
                    T.gemm(k, q, p, transpose_B=True, policy=_BY_ROWS)
                    T.clear(grad_p)
                    T.gemm(v, grad_out, grad_p, transpose_B=True, policy=_BY_ROWS)
                    for r in parallel(GATHER):
                        is_listed = member[r] < T.min(tile_tokens, count - step * tile_tokens)
                        seen[r] = T.if_then_else(is_listed, T.min(left, end[r] - key), 0)
                    for j, r in parallel(KEYS, GATHER):
                        log_p = T.if_then_else(j < seen[r], p[j, r] * scale - lse[r], LOWEST)
                        p[j, r] = T.exp2(log_p * LOG2_E)
                        grad_p[j, r] = p[j, r] * (grad_p[j, r] - delta[r])
                    T.copy(p, rounded_p)
                    T.gemm(rounded_p, grad_out, grad_v, policy=_BY_ROWS)
                    T.copy(grad_p, grad_logits)
                    T.gemm(grad_logits, q, grad_k, policy=_BY_ROWS)

            for j, d in parallel(KEYS, D_TILE):
                if j < left and d < D:
                    PartK[piece, cut * KEYS + j, d] = grad_k[j, d] * scale
            for j, d in parallel(KEYS, DV_TILE):
                if j < left and d < DV:
                    PartV[piece, cut * KEYS + j, d] = grad_v[j, d]

    return nsa_key_gradient
