"""The TileLang backward kernels. Neither uses atomics, so results repeat bit for bit.

Delta is dO · out, less the gradient of the LSE. Reach is as in `forward`.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, Config

ROWS = 32  # (token, head) pairs that the key kernel gathers at a time


def query_gradient_kernel(config: Config):
    """Walks the slots as the forward does."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, KEYS = config.tiles
    shared, fragment, parallel = config.dialect
    queries, keys, kv_heads = T.dynamic("queries"), T.dynamic("keys"), T.dynamic("kv_heads")
    group, width = T.dynamic("group"), T.dynamic("width")

    @T.prim_func
    def nsa_query_gradient(
        Q: T.Tensor((queries, kv_heads, group, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        GradOut: T.Tensor((queries, kv_heads, group, DV), dtype),
        Lse: T.Tensor((queries, kv_heads, group), "float32"),
        Delta: T.Tensor((queries, kv_heads, group), "float32"),
        Reach: T.Tensor((queries, 2), "int32"),
        Indices: T.Tensor((queries, kv_heads, width), "int32"),
        Counts: T.Tensor((queries, kv_heads), "int32"),
        GradQ: T.Tensor((queries, kv_heads, group, D), dtype),
        scale: T.float32,
    ):
        with T.Kernel(queries, kv_heads, T.ceildiv(group, HEADS), threads=32) as (token, kv, part):
            q = shared((HEADS, D_TILE), dtype)
            grad_out = shared((HEADS, DV_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            logits = fragment((HEADS, KEYS), "float32")
            grad_p = fragment((HEADS, KEYS), "float32")
            grad_logits = fragment((HEADS, KEYS), dtype)
            grad_q = fragment((HEADS, D_TILE), "float32")
            lse = fragment((HEADS,), "float32")
            delta = fragment((HEADS,), "float32")
            repeats = T.alloc_local((1,), "int32")

            head = part * HEADS
            first_key = Reach[token, 0]
            reach = Reach[token, 1]
            for h, d in parallel(HEADS, D_TILE):
                q[h, d] = T.if_then_else(head + h < group and d < D, Q[token, kv, head + h, d], 0)
            for h, d in parallel(HEADS, DV_TILE):
                grad_out[h, d] = T.if_then_else(
                    head + h < group and d < DV, GradOut[token, kv, head + h, d], 0
                )
            for h in parallel(HEADS):
                lse[h] = T.if_then_else(head + h < group, Lse[token, kv, head + h], 0)
                delta[h] = T.if_then_else(head + h < group, Delta[token, kv, head + h], 0)
            T.fill(grad_q, 0)

            for slot in T.serial(Counts[token, kv]):
                block = Indices[token, kv, slot]
                repeats[0] = 0
                for earlier in T.serial(slot):
                    repeats[0] += T.if_then_else(Indices[token, kv, earlier] == block, 1, 0)
                if block >= 0 and block < T.ceildiv(reach, BLOCK) and repeats[0] == 0:
                    visible = T.min(BLOCK, reach - block * BLOCK)
                    for step in T.serial(T.ceildiv(visible, KEYS)):
                        key = first_key + block * BLOCK + step * KEYS
                        left = visible - step * KEYS
                        for j, d in parallel(KEYS, D_TILE):
                            k[j, d] = T.if_then_else(j < left and d < D, K[key + j, kv, d], 0)
                        for j, d in parallel(KEYS, DV_TILE):
                            v[j, d] = T.if_then_else(j < left and d < DV, V[key + j, kv, d], 0)

                        T.clear(logits)
                        T.gemm(q, k, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                        T.clear(grad_p)
                        T.gemm(
                            grad_out, v, grad_p, transpose_B=True, policy=T.GemmWarpPolicy.FullRow
                        )
                        for h, j in parallel(HEADS, KEYS):
                            p = T.exp2((logits[h, j] * scale - lse[h]) * LOG2_E)
                            grad_p[h, j] = T.if_then_else(
                                j < left, p * (grad_p[h, j] - delta[h]), 0
                            )
                        T.copy(grad_p, grad_logits)
                        T.gemm(grad_logits, k, grad_q, policy=T.GemmWarpPolicy.FullRow)

            for h, d in parallel(HEADS, D_TILE):
                if head + h < group and d < D:
                    GradQ[token, kv, head + h, d] = grad_q[h, d] * scale

    return nsa_query_gradient


def key_gradient_kernel(config: Config):
    """A program owns some keys of one block, and gathers the rows that selected it."""
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, KEYS = config.tiles
    shared, fragment, parallel = config.dialect
    queries, keys, kv_heads = T.dynamic("queries"), T.dynamic("keys"), T.dynamic("kv_heads")
    group, blocks, readers = T.dynamic("group"), T.dynamic("blocks"), T.dynamic("readers")

    @T.prim_func
    def nsa_key_gradient(
        Q: T.Tensor((queries, kv_heads, group, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        GradOut: T.Tensor((queries, kv_heads, group, DV), dtype),
        Lse: T.Tensor((queries, kv_heads, group), "float32"),
        Delta: T.Tensor((queries, kv_heads, group), "float32"),
        Reach: T.Tensor((queries, 2), "int32"),
        Blocks: T.Tensor((blocks, 2), "int32"),  # a block's first key, and how many it holds
        Lists: T.Tensor((blocks, kv_heads, 2), "int32"),  # its first reader, and how many it has
        Readers: T.Tensor((readers,), "int32"),  # query tokens
        GradK: T.Tensor((keys, kv_heads, D), dtype),
        GradV: T.Tensor((keys, kv_heads, DV), dtype),
        scale: T.float32,
    ):
        with T.Kernel(blocks, kv_heads, T.ceildiv(BLOCK, KEYS), threads=2 * KEYS) as (b, kv, part):
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            q = shared((ROWS, D_TILE), dtype)
            grad_out = shared((ROWS, DV_TILE), dtype)
            row = shared((ROWS,), "int32")
            token = shared((ROWS,), "int32")
            head = shared((ROWS,), "int32")
            lse = shared((ROWS,), "float32")
            delta = shared((ROWS,), "float32")
            seen = shared((ROWS,), "int32")  # how many of this tile's keys a row sees
            p = fragment((KEYS, ROWS), "float32")
            grad_p = fragment((KEYS, ROWS), "float32")
            rounded_p = fragment((KEYS, ROWS), dtype)
            grad_logits = fragment((KEYS, ROWS), dtype)
            grad_k = fragment((KEYS, D_TILE), "float32")
            grad_v = fragment((KEYS, DV_TILE), "float32")

            key = Blocks[b, 0] + part * KEYS
            left = Blocks[b, 1] - part * KEYS
            first_reader = Lists[b, kv, 0]
            rows = Lists[b, kv, 1] * group
            for j, d in parallel(KEYS, D_TILE):
                k[j, d] = T.if_then_else(j < left and rows > 0 and d < D, K[key + j, kv, d], 0)
            for j, d in parallel(KEYS, DV_TILE):
                v[j, d] = T.if_then_else(j < left and rows > 0 and d < DV, V[key + j, kv, d], 0)
            T.fill(grad_k, 0)
            T.fill(grad_v, 0)

            for step in T.serial(T.ceildiv(rows, ROWS)):
                # Past the end of the list a tile repeats the last row, which then sees no key.
                for r in parallel(ROWS):
                    row[r] = T.min(step * ROWS + r, rows - 1)
                # Dividing a stored value hides it from the vectoriser, whose proofs take minutes.
                for r in parallel(ROWS):
                    token[r] = Readers[first_reader + T.truncdiv(row[r], group)]
                    head[r] = T.truncmod(row[r], group)
                for r in parallel(ROWS):
                    lse[r] = Lse[token[r], kv, head[r]]
                    delta[r] = Delta[token[r], kv, head[r]]
                    in_reach = T.min(left, Reach[token[r], 0] + Reach[token[r], 1] - key)
                    seen[r] = T.if_then_else(step * ROWS + r < rows, in_reach, 0)
                for r, d in parallel(ROWS, D_TILE):
                    q[r, d] = T.if_then_else(d < D, Q[token[r], kv, head[r], d], 0)
                for r, d in parallel(ROWS, DV_TILE):
                    grad_out[r, d] = T.if_then_else(d < DV, GradOut[token[r], kv, head[r], d], 0)

                T.clear(p)
                T.gemm(k, q, p, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                T.clear(grad_p)
                T.gemm(v, grad_out, grad_p, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                for j, r in parallel(KEYS, ROWS):
                    p[j, r] = T.if_then_else(
                        j < seen[r], T.exp2((p[j, r] * scale - lse[r]) * LOG2_E), 0
                    )
                    grad_p[j, r] = p[j, r] * (grad_p[j, r] - delta[r])
                T.copy(p, rounded_p)
                T.gemm(rounded_p, grad_out, grad_v, policy=T.GemmWarpPolicy.FullRow)
                T.copy(grad_p, grad_logits)
                T.gemm(grad_logits, q, grad_k, policy=T.GemmWarpPolicy.FullRow)

            for j, d in parallel(KEYS, D_TILE):
                if j < left and d < D:
                    GradK[key + j, kv, d] = grad_k[j, d] * scale
            for j, d in parallel(KEYS, DV_TILE):
                if j < left and d < DV:
                    GradV[key + j, kv, d] = grad_v[j, d]

    return nsa_key_gradient
