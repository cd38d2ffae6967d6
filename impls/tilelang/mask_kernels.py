"""Flash attention in TileLang under a block mask with one plane for each query head.

`config.query_block` tokens share a row of the mask. If they are several, a tile that no row
selects is not loaded. A span is a sequence's first token and its length.
"""

from typing import Any

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, Config
from sparsecheck.impls.tilelang.tiles import tile_macros

_BY_ROWS = T.GemmWarpPolicy.FullRow


def _symbols() -> list[Any]:
    names = "queries", "keys", "heads", "kv_heads", "sequences", "mask_rows", "blocks"
    return [T.dynamic(name) for name in names]


def _mask_macros(config: Config):
    _, _, parallel = config.dialect
    STEP = config.query_block

    @T.macro
    def find_wanted(wanted, Mask, sequence, head, token, rows, block):
        """Whether a tile of `rows` tokens must visit the block."""
        wanted[0] = T.if_then_else(STEP == 1, 1, 0)
        if STEP > 1:
            for row in T.serial(token // STEP, (token + rows + STEP - 1) // STEP):
                wanted[0] += T.if_then_else(Mask[sequence, head, row, block] != 0, 1, 0)

    @T.macro
    def find_seen(seen, Mask, sequence, head, token, rows, block, reach, causal, held):
        """How many of a tile's `held` keys each row sees. Its first row reaches `reach` of them."""
        for i in parallel(seen.shape[0]):
            seen[i] = T.if_then_else(
                i < rows and Mask[sequence, head, (token + i) // STEP, block] != 0,
                T.min(held, reach + causal * i),
                0,
            )

    return find_wanted, find_seen


def masked_forward_kernel(config: Config):
    """A program owns some tokens of one query head."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.tiles
    shared, fragment, parallel = config.dialect
    (load, _, softmax_step), (find_wanted, find_seen) = tile_macros(config), _mask_macros(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks = _symbols()
    grid = sequences, heads, T.ceildiv(mask_rows * config.query_block, TILE)

    @T.prim_func
    def masked_forward(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        Out: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(*grid, threads=2 * TILE) as (s, head, tile):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")
            weights = fragment((TILE, TILE), dtype)
            out = fragment((TILE, DV_TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")
            wanted = T.alloc_local((1,), "int32")

            token = tile * TILE
            first = QSpans[s, 0] + token
            rows = T.min(TILE, QSpans[s, 1] - token)
            reach = KSpans[s, 1] - causal * (QSpans[s, 1] - 1 - token)
            furthest = T.if_then_else(rows > 0, T.max(reach + causal * (rows - 1), 0), 0)
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST)

            for block in T.serial(T.ceildiv(furthest, BLOCK)):
                find_wanted(wanted, Mask, s, head, token, rows, block)
                end = T.min(furthest, (block + 1) * BLOCK)
                for step in T.serial(T.min(wanted[0], 1) * T.ceildiv(end - block * BLOCK, TILE)):
                    key = block * BLOCK + step * TILE
                    find_seen(
                        seen, Mask, s, head, token, rows, block, reach - key, causal, end - key
                    )
                    load(k, K, KSpans[s, 0] + key, kv, end - key)
                    load(v, V, KSpans[s, 0] + key, kv, end - key)
                    T.clear(logits)
                    T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                    for i, j in parallel(TILE, TILE):
                        logits[i, j] = T.if_then_else(j < seen[i], logits[i, j] * scale, LOWEST)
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

    return masked_forward


def masked_query_gradient_kernel(config: Config):
    """Walks the blocks as the forward does."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.tiles
    shared, fragment, parallel = config.dialect
    (load, store, _), (find_wanted, find_seen) = tile_macros(config), _mask_macros(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks = _symbols()
    grid = sequences, heads, T.ceildiv(mask_rows * config.query_block, TILE)

    @T.prim_func
    def masked_query_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        GradQ: T.Tensor((queries, heads, D), dtype),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(*grid, threads=2 * TILE) as (s, head, tile):
            q = shared((TILE, D_TILE), dtype)
            grad_out = shared((TILE, DV_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            seen = shared((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")
            grad_p = fragment((TILE, TILE), "float32")
            grad_logits = fragment((TILE, TILE), dtype)
            grad_q = fragment((TILE, D_TILE), "float32")
            lse = fragment((TILE,), "float32")
            delta = fragment((TILE,), "float32")
            wanted = T.alloc_local((1,), "int32")

            token = tile * TILE
            first = QSpans[s, 0] + token
            rows = T.min(TILE, QSpans[s, 1] - token)
            reach = KSpans[s, 1] - causal * (QSpans[s, 1] - 1 - token)
            furthest = T.if_then_else(rows > 0, T.max(reach + causal * (rows - 1), 0), 0)
            kv = T.truncdiv(head, group)
            load(q, Q, first, head, rows)
            load(grad_out, GradOut, first, head, rows)
            for i in parallel(TILE):
                lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
            T.fill(grad_q, 0)

            for block in T.serial(T.ceildiv(furthest, BLOCK)):
                find_wanted(wanted, Mask, s, head, token, rows, block)
                end = T.min(furthest, (block + 1) * BLOCK)
                for step in T.serial(T.min(wanted[0], 1) * T.ceildiv(end - block * BLOCK, TILE)):
                    key = block * BLOCK + step * TILE
                    find_seen(
                        seen, Mask, s, head, token, rows, block, reach - key, causal, end - key
                    )
                    load(k, K, KSpans[s, 0] + key, kv, end - key)
                    load(v, V, KSpans[s, 0] + key, kv, end - key)
                    T.clear(logits)
                    T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                    T.clear(grad_p)
                    T.gemm(grad_out, v, grad_p, transpose_B=True, policy=_BY_ROWS)
                    for i, j in parallel(TILE, TILE):
                        p = T.exp2((logits[i, j] * scale - lse[i]) * LOG2_E)
                        grad_p[i, j] = T.if_then_else(j < seen[i], p * (grad_p[i, j] - delta[i]), 0)
                    T.copy(grad_p, grad_logits)
                    T.gemm(grad_logits, k, grad_q, policy=_BY_ROWS)

            store(grad_q, scale, GradQ, first, head, rows)

    return masked_query_gradient


def masked_key_gradient_kernel(config: Config):
    """A program owns some keys of one block, and walks its column in each head of the group."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, TILE = config.tiles
    PARTS = -(-BLOCK // TILE)
    shared, fragment, parallel = config.dialect
    (load, store, _), (find_wanted, find_seen) = tile_macros(config), _mask_macros(config)
    queries, keys, heads, kv_heads, sequences, mask_rows, blocks = _symbols()

    @T.prim_func
    def masked_key_gradient(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Mask: T.Tensor((sequences, heads, mask_rows, blocks), "uint8"),
        QSpans: T.Tensor((sequences, 2), "int32"),
        KSpans: T.Tensor((sequences, 2), "int32"),
        GradOut: T.Tensor((queries, heads, DV), dtype),
        Lse: T.Tensor((queries, heads), "float32"),
        Delta: T.Tensor((queries, heads), "float32"),
        GradK: T.Tensor((keys, kv_heads, D), dtype),
        GradV: T.Tensor((keys, kv_heads, DV), dtype),
        scale: T.float32,
        group: T.int32,
        causal: T.int32,
    ):
        with T.Kernel(sequences, kv_heads, blocks * PARTS, threads=2 * TILE) as (s, kv, part):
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
            wanted = T.alloc_local((1,), "int32")

            block = part // PARTS
            key = block * BLOCK + part % PARTS * TILE
            held = T.min(KSpans[s, 1], (block + 1) * BLOCK) - key
            first_tile = causal * T.max(key + QSpans[s, 1] - KSpans[s, 1], 0) // TILE
            tiles = T.if_then_else(held > 0, T.ceildiv(QSpans[s, 1], TILE) - first_tile, 0)
            load(k, K, KSpans[s, 0] + key, kv, held)
            load(v, V, KSpans[s, 0] + key, kv, held)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            for visit in T.serial(group * tiles):
                head = kv * group + T.truncmod(visit, group)
                token = (first_tile + T.truncdiv(visit, group)) * TILE
                first = QSpans[s, 0] + token
                rows = T.min(TILE, QSpans[s, 1] - token)
                reach = KSpans[s, 1] - causal * (QSpans[s, 1] - 1 - token)
                find_wanted(wanted, Mask, s, head, token, rows, block)
                if wanted[0] > 0:
                    find_seen(seen, Mask, s, head, token, rows, block, reach - key, causal, held)
                    load(q, Q, first, head, rows)
                    load(grad_out, GradOut, first, head, rows)
                    for i in parallel(TILE):
                        lse[i] = T.if_then_else(i < rows, Lse[first + i, head], 0)
                        delta[i] = T.if_then_else(i < rows, Delta[first + i, head], 0)
                    T.clear(p)
                    T.gemm(k, q, p, transpose_B=True, policy=_BY_ROWS)
                    T.clear(grad_p)
                    T.gemm(v, grad_out, grad_p, transpose_B=True, policy=_BY_ROWS)
                    for j, i in parallel(TILE, TILE):
                        p[j, i] = T.if_then_else(
                            j < seen[i], T.exp2((p[j, i] * scale - lse[i]) * LOG2_E), 0
                        )
                        grad_p[j, i] = p[j, i] * (grad_p[j, i] - delta[i])
                    T.copy(p, rounded_p)
                    T.gemm(rounded_p, grad_out, grad_v, policy=_BY_ROWS)
                    T.copy(grad_p, grad_logits)
                    T.gemm(grad_logits, q, grad_k, policy=_BY_ROWS)

            store(grad_k, scale, GradK, KSpans[s, 0] + key, kv, held)
            store(grad_v, 1, GradV, KSpans[s, 0] + key, kv, held)

    return masked_key_gradient
