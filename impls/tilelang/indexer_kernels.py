"""The indexer's logits in TileLang: one fp8 product for each head, summed in float32."""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import TILE, Config

KEYS = 64  # in a tile


def indexer_kernel(config: Config):
    """A program owns a tile of the logits, and multiplies nothing if no row's range meets it.

    Loads are not masked: past the end they repeat the last token, whose results are not stored.
    """
    dtype, D = config.dtype, config.head_dim
    shared, fragment, parallel = config.dialect
    queries, keys, heads = T.dynamic("queries"), T.dynamic("keys"), T.dynamic("heads")

    @T.prim_func
    def indexer_logits(
        Q: T.Tensor((queries, heads, D), dtype),
        K: T.Tensor((keys, D), dtype),
        KScale: T.Tensor((keys,), "float32"),
        Weights: T.Tensor((queries, heads), "float32"),
        Ranges: T.Tensor((queries, 2), "int32"),
        Logits: T.Tensor((queries, keys), "float32"),  # filled with -inf
    ):
        with T.Kernel(T.ceildiv(queries, TILE), T.ceildiv(keys, KEYS), threads=2 * TILE) as (x, y):
            q = shared((TILE, D), dtype)
            k = shared((KEYS, D), dtype)
            weight = shared((TILE,), "float32")
            scores = fragment((TILE, KEYS), "float32")
            sums = fragment((TILE, KEYS), "float32")
            wanted = T.alloc_local((1,), "int32")

            first = x * TILE
            key = y * KEYS
            wanted[0] = 0
            for row in T.serial(first, T.min(first + TILE, queries)):
                if T.max(Ranges[row, 0], key) < T.min(Ranges[row, 1], key + KEYS):
                    wanted[0] = 1
            for j, d in parallel(KEYS, D):
                k[j, d] = K[T.min(key + j, keys - 1), d]
            T.fill(sums, 0)

            for head in T.serial(wanted[0] * heads):
                for i, d in parallel(TILE, D):
                    q[i, d] = Q[T.min(first + i, queries - 1), head, d]
                for i in parallel(TILE):
                    weight[i] = Weights[T.min(first + i, queries - 1), head]
                T.clear(scores)
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in parallel(TILE, KEYS):
                    sums[i, j] += weight[i] * T.max(scores[i, j], 0)

            for i, j in parallel(TILE, KEYS):
                row = T.min(first + i, queries - 1)
                if first + i < queries and Ranges[row, 0] <= key + j and key + j < Ranges[row, 1]:
                    Logits[first + i, key + j] = sums[i, j] * KScale[key + j]

    return indexer_logits
