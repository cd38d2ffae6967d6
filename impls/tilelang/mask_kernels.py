"""Flash attention in TileLang under a block mask with one plane for each query head.

`visit_kernels` explains the mask, the spans and Visits. Loading from L2 bounds these kernels, since
a tile of keys serves only one tile of tokens.
"""

from typing import Any

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, Config
from sparsecheck.impls.tilelang.tiles import tile_macros, weights_macro

_BY_ROWS = T.GemmWarpPolicy.FullRow
_ROWS = 32  # in a program of `delta_kernel`


def _symbols() -> list[Any]:
    names = "queries", "keys", "heads", "kv_heads", "sequences", "mask_rows", "blocks"
    return [T.dynamic(name) for name in (*names, "tiles", "room")]


def _threads(config: Config) -> int:
    """A warp takes at least 16 of a tile's rows."""
    return min(config.threads(128), 2 * config.wide_tiles[2])


def _mask_macros(config: Config):
    _, _, parallel = config.dialect
    STEP, BLOCK, TILE = config.query_block, config.block_size, config.wide_tiles[2]
    PARTS = -(-BLOCK // TILE)

    @T.macro
    def load(tile, source, start, first, end, head):
        """TileLang copies ahead only without a condition, so the rows from `end` on repeat."""
        if config.whole_tiles:
            T.copy(source[start + first : start + first + TILE, head, :], tile)
        else:
            for strip, i, d in parallel(T.ceildiv(tile.shape[1], 64), TILE, min(64, tile.shape[1])):
                tile[i, strip * 64 + d] = T.if_then_else(
                    strip * 64 + d < source.shape[2],
                    source[start + T.min(first + i, end - 1), head, strip * 64 + d],
                    0,
                )

    def keys_seen(Mask, QSpans, KSpans, causal, s, head, token, block):
        """Past the last key of the block that a token sees."""
        reach = KSpans[s, 1] - causal * (QSpans[s, 1] - 1 - token)
        selects = token < QSpans[s, 1]
        if STEP % TILE:  # otherwise all tokens of a tile select whatever it visits
            selects = T.And(
                selects, Mask[s, head, T.min(token, QSpans[s, 1] - 1) // STEP, block] != 0
            )
        return T.if_then_else(selects, T.min(reach, (block + 1) * BLOCK), 0)

    return load, keys_seen, PARTS


def masked_forward_kernel(config: Config):
    """A program owns some tokens of one query head."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.wide_tiles
    shared, fragment, parallel = config.dialect
    load, keys_seen, PARTS = _mask_macros(config)
    into_weights = weights_macro(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks, tiles, room = _symbols()

    @T.prim_func
    def masked_forward(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        Visits: T.Tensor((sequences, heads, tiles, room), "int32"),
        Out: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(sequences * tiles, heads, threads=_threads(config)) as (x, head):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = fragment((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")  # in base 2
            weights = fragment((TILE, TILE), dtype)
            out = fragment((TILE, DV_TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")
            # Left alone, ptxas takes four registers too many for three programs to overlap.
            T.attr(None, "tl.min_blocks_per_sm", 2 if config.whole_tiles else 3)
            if config.whole_tiles:
                T.annotate_producer_reg_dealloc(24)
                T.annotate_consumer_reg_alloc(232)

            s, tile = T.truncdiv(x, tiles), T.truncmod(x, tiles)
            token = tile * TILE
            kv = T.truncdiv(head, group)
            q_start, q_len, k_start, k_len = QSpans[s, 0], QSpans[s, 1], KSpans[s, 0], KSpans[s, 1]

            if token < q_len:
                load(q, Q, q_start, token, q_len, head)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST / 2)

            for step in T.Pipelined(Visits[s, head, tile, 0] * PARTS, num_stages=config.stages()):
                block = Visits[s, head, tile, 1 + step // PARTS]
                key = block * BLOCK + step % PARTS * TILE
                end = T.min(k_len, (block + 1) * BLOCK)
                load(k, K, k_start, key, end, kv)
                load(v, V, k_start, key, end, kv)
                for i in parallel(TILE):
                    seen[i] = (
                        keys_seen(Mask, QSpans, KSpans, causal, s, head, token + i, block) - key
                    )
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                for i, j in parallel(TILE, TILE):
                    logits[i, j] = T.if_then_else(
                        j < seen[i], logits[i, j] * (scale * LOG2_E), LOWEST
                    )
                into_weights(logits, largest, decay, of_tile)
                T.reduce_sum(logits, of_tile, dim=1)
                for i in parallel(TILE):
                    total[i] = total[i] * decay[i] + of_tile[i]
                for i, d in parallel(TILE, DV_TILE):
                    out[i, d] *= decay[i]
                T.copy(logits, weights)
                T.gemm(weights, v, out, policy=_BY_ROWS)

            # The largest weight is 1, so only an empty row has a smaller total.
            for i, d in parallel(TILE, DV_TILE):
                if token + i < q_len and d < DV:
                    Out[q_start + token + i, head, d] = out[i, d] / T.max(total[i], 1)
            for i in parallel(TILE):
                if token + i < q_len:
                    Lse[q_start + token + i, head] = (largest[i] + T.log2(total[i])) / LOG2_E

    return masked_forward


def delta_kernel(config: Config):
    """dO · out less the LSE's gradient. torch would copy both into float32 first."""
    dtype, DV, DV_TILE = config.dtype, config.value_dim, config.tiles[1]
    _, fragment, parallel = config.dialect
    rows = T.dynamic("rows")

    @T.prim_func
    def row_delta(
        Out: T.Tensor((rows, DV), dtype),
        GradOut: T.Tensor((rows, DV), dtype),
        GradLse: T.Tensor((rows,), "float32"),
        Delta: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, _ROWS), threads=128) as x:
            products = fragment((_ROWS, DV_TILE), "float32")
            sums = fragment((_ROWS,), "float32")
            for i, d in parallel(_ROWS, DV_TILE):
                row = T.min(x * _ROWS + i, rows - 1)
                products[i, d] = T.if_then_else(
                    d < DV, T.cast(Out[row, d], "float32") * T.cast(GradOut[row, d], "float32"), 0
                )
            T.reduce_sum(products, sums, dim=1)
            for i in parallel(_ROWS):
                if x * _ROWS + i < rows:
                    Delta[x * _ROWS + i] = sums[i] - GradLse[x * _ROWS + i]

    return row_delta


def masked_query_gradient_kernel(config: Config):
    """Walks the blocks as the forward does."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.wide_tiles
    shared, fragment, parallel = config.dialect
    (_, store, _), (load, keys_seen, PARTS) = tile_macros(config), _mask_macros(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks, tiles, room = _symbols()

    @T.prim_func
    def masked_query_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        Visits: T.Tensor((sequences, heads, tiles, room), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        GradQ: T.Tensor((queries, heads, D), dtype),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(sequences * tiles, heads, threads=_threads(config)) as (x, head):
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = fragment((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            grad_logits = fragment((TILE, TILE), dtype)
            grad_q = fragment((TILE, D_TILE), "float32")
            lse = fragment((TILE,), "float32")
            delta = fragment((TILE,), "float32")

            s, tile = T.truncdiv(x, tiles), T.truncmod(x, tiles)
            token = tile * TILE
            kv = T.truncdiv(head, group)
            q_start, q_len, k_start, k_len = QSpans[s, 0], QSpans[s, 1], KSpans[s, 0], KSpans[s, 1]
            if token < q_len:
                load(q, Q, q_start, token, q_len, head)
                load(grad_out, GradOut, q_start, token, q_len, head)
            for i in parallel(TILE):
                lse[i] = T.if_then_else(token + i < q_len, Lse[q_start + token + i, head], 0)
                delta[i] = T.if_then_else(token + i < q_len, Delta[q_start + token + i, head], 0)
            T.fill(grad_q, 0)

            for step in T.Pipelined(Visits[s, head, tile, 0] * PARTS, num_stages=config.stages()):
                block = Visits[s, head, tile, 1 + step // PARTS]
                key = block * BLOCK + step % PARTS * TILE
                end = T.min(k_len, (block + 1) * BLOCK)
                load(k, K, k_start, key, end, kv)
                load(v, V, k_start, key, end, kv)
                for i in parallel(TILE):
                    seen[i] = (
                        keys_seen(Mask, QSpans, KSpans, causal, s, head, token + i, block) - key
                    )
                T.clear(grad_p)
                T.gemm(grad_out, v, grad_p, transpose_B=True, policy=_BY_ROWS)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                for i, j in parallel(TILE, TILE):
                    p = T.exp2((logits[i, j] * scale - lse[i]) * LOG2_E)
                    grad_p[i, j] = T.if_then_else(j < seen[i], p * (grad_p[i, j] - delta[i]), 0)
                T.copy(grad_p, grad_logits)
                T.gemm(grad_logits, k, grad_q, policy=_BY_ROWS)

            store(grad_q, scale, GradQ, q_start + token, head, q_len - token)

    return masked_query_gradient


def masked_key_gradient_kernel(config: Config):
    """A program owns some keys of one block, and walks its column in each head of the group."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.wide_tiles
    shared, fragment, parallel = config.dialect
    (_, store, _), (load, keys_seen, PARTS) = tile_macros(config), _mask_macros(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks, _, room = _symbols()

    @T.prim_func
    def masked_key_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        Visits: T.Tensor((sequences, heads, blocks, room), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        GradK: T.Tensor((keys, kv_heads, D), dtype),
        GradV: T.Tensor((keys, kv_heads, DV), dtype),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(sequences * blocks * PARTS, kv_heads, threads=_threads(config)) as (x, kv):
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            lse = shared((TILE,), "float32")
            delta = shared((TILE,), "float32")
            p = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            rounded_p = fragment((TILE, TILE), dtype)
            grad_logits = fragment((TILE, TILE), dtype)
            grad_k = fragment((TILE, D_TILE), "float32")
            grad_v = fragment((TILE, DV_TILE), "float32")

            s, block = T.truncdiv(x // PARTS, blocks), T.truncmod(x // PARTS, blocks)
            key = block * BLOCK + x % PARTS * TILE
            q_start, q_len, k_start = QSpans[s, 0], QSpans[s, 1], KSpans[s, 0]
            end = T.min(KSpans[s, 1], (block + 1) * BLOCK)
            if key < end:
                load(k, K, k_start, key, end, kv)
                load(v, V, k_start, key, end, kv)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            for member in T.serial(T.if_then_else(key < end, group, 0)):
                head = kv * group + member
                for visit in T.Pipelined(Visits[s, head, block, 0], num_stages=config.stages()):
                    token = Visits[s, head, block, 1 + visit] * TILE
                    load(q, Q, q_start, token, q_len, head)
                    load(grad_out, GradOut, q_start, token, q_len, head)
                    for i in parallel(TILE):
                        lse[i] = Lse[q_start + T.min(token + i, q_len - 1), head]
                    for i in parallel(TILE):
                        delta[i] = Delta[q_start + T.min(token + i, q_len - 1), head]
                    for i in parallel(TILE):
                        seen[i] = (
                            keys_seen(Mask, QSpans, KSpans, causal, s, head, token + i, block) - key
                        )
                    T.clear(p)
                    T.gemm(k, q, p, transpose_B=True, policy=_BY_ROWS)
                    for j, i in parallel(TILE, TILE):
                        p[j, i] = T.if_then_else(
                            j < seen[i], T.exp2((p[j, i] * scale - lse[i]) * LOG2_E), 0
                        )
                    T.clear(grad_p)
                    T.gemm(v, grad_out, grad_p, transpose_B=True, policy=_BY_ROWS)
                    T.copy(p, rounded_p)
                    T.gemm(rounded_p, grad_out, grad_v, policy=_BY_ROWS)
                    for j, i in parallel(TILE, TILE):
                        grad_p[j, i] = p[j, i] * (grad_p[j, i] - delta[i])
                    T.copy(grad_p, grad_logits)
                    T.gemm(grad_logits, q, grad_k, policy=_BY_ROWS)

            store(grad_k, scale, GradK, k_start + key, kv, end - key)
            store(grad_v, 1, GradV, k_start + key, kv, end - key)

    return masked_key_gradient
