"""The TileLang forward kernel.

A program owns up to 16 query heads of one token, and walks that token's index list slot by slot.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, LOWEST, Config


def forward_kernel(config: Config):
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, KEYS = config.tiles
    shared, fragment, parallel = config.dialect
    queries, keys, kv_heads = T.dynamic("queries"), T.dynamic("keys"), T.dynamic("kv_heads")
    group, width = T.dynamic("group"), T.dynamic("width")

    @T.prim_func
    def nsa_forward(
        Q: T.Tensor((queries, kv_heads, group, D), dtype),
        K: T.Tensor((keys, kv_heads, D), dtype),
        V: T.Tensor((keys, kv_heads, DV), dtype),
        Indices: T.Tensor((queries, kv_heads, width), "int32"),
        Counts: T.Tensor((queries, kv_heads), "int32"),
        Reach: T.Tensor((queries, 2), "int32"),  # a token's first key, and how many it may see
        Out: T.Tensor((queries, kv_heads, group, DV), dtype),
        Lse: T.Tensor((queries, kv_heads, group), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(queries, kv_heads, T.ceildiv(group, HEADS), threads=32) as (token, kv, part):
            q = shared((HEADS, D_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            logits = fragment((HEADS, KEYS), "float32")
            weights = fragment((HEADS, KEYS), dtype)
            out = fragment((HEADS, DV_TILE), "float32")
            largest = fragment((HEADS,), "float32")
            decay = fragment((HEADS,), "float32")
            total = fragment((HEADS,), "float32")
            of_tile = fragment((HEADS,), "float32")
            repeats = T.alloc_local((1,), "int32")

            head = part * HEADS
            first_key = Reach[token, 0]
            reach = Reach[token, 1]
            for h, d in parallel(HEADS, D_TILE):
                q[h, d] = T.if_then_else(head + h < group and d < D, Q[token, kv, head + h, d], 0)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST)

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
                        for h, j in parallel(HEADS, KEYS):
                            logits[h, j] = T.if_then_else(j < left, logits[h, j] * scale, LOWEST)
                        T.reduce_max(logits, of_tile, dim=1, clear=True)
                        for h in parallel(HEADS):
                            decay[h] = T.exp2(T.min(largest[h] - of_tile[h], 0) * LOG2_E)
                            largest[h] = T.max(largest[h], of_tile[h])
                        for h, j in parallel(HEADS, KEYS):
                            logits[h, j] = T.exp2((logits[h, j] - largest[h]) * LOG2_E)
                        T.reduce_sum(logits, of_tile, dim=1)
                        for h in parallel(HEADS):
                            total[h] = total[h] * decay[h] + of_tile[h]
                        for h, d in parallel(HEADS, DV_TILE):
                            out[h, d] *= decay[h]
                        T.copy(logits, weights)
                        T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)

            # The largest weight is 1, so only an empty row has a smaller total.
            for h, d in parallel(HEADS, DV_TILE):
                if head + h < group and d < DV:
                    Out[token, kv, head + h, d] = out[h, d] / T.max(total[h], 1)
            for h in parallel(HEADS):
                if head + h < group:
                    Lse[token, kv, head + h] = largest[h] + T.log2(total[h]) / LOG2_E

    return nsa_forward
