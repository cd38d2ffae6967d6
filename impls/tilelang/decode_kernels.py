"""Split-KV decoding in TileLang: the splits take slots in turn, and a merge joins them.

A padded cache is a paged one with a single page for each sequence.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, LOWEST, Config
from sparsecheck.impls.tilelang.tiles import tile_macros


def split_kernel(config: Config):
    dtype, D, DV, BLOCK = config.dtype, config.head_dim, config.value_dim, config.block_size
    D_TILE, DV_TILE, KEYS = (max(32, size) for size in config.wide_tiles)  # 8 columns for a warp
    shared, fragment, parallel = config.dialect
    _, _, softmax_step = tile_macros(config)
    batch, kv_heads, group = T.dynamic("batch"), T.dynamic("kv_heads"), T.dynamic("group")
    cells, pages = T.dynamic("cells"), T.dynamic("pages")
    width, splits = T.dynamic("width"), T.dynamic("splits")

    @T.prim_func
    def decode_split(
        Q: T.Tensor((batch, kv_heads, group, D), dtype),
        K: T.Tensor((cells, D), dtype),  # [pages, page size, Hkv]: one axis compiles faster
        V: T.Tensor((cells, DV), dtype),
        Lengths: T.Tensor((batch,), "int32"),
        Blocks: T.Tensor((batch, kv_heads, width), "int32"),
        Table: T.Tensor((batch, pages), "int32"),
        PartOut: T.Tensor((splits, batch, kv_heads, group, DV), "float32"),
        PartLse: T.Tensor((splits, batch, kv_heads, group), "float32"),
        scale: T.float32,
        page_size: T.int32,
        left_padded: T.int32,
    ):
        with T.Kernel(batch * splits, kv_heads, T.ceildiv(group, HEADS), threads=128) as (
            x,
            kv,
            z,
        ):
            q = shared((HEADS, D_TILE), dtype)
            k = shared((KEYS, D_TILE), dtype)
            v = shared((KEYS, DV_TILE), dtype)
            place = shared((KEYS,), "int32")
            cell = shared((KEYS,), "int32")
            logits = fragment((HEADS, KEYS), "float32")
            weights = shared((HEADS, KEYS), dtype)
            out = fragment((HEADS, DV_TILE), "float32")
            largest = fragment((HEADS,), "float32")
            total = fragment((HEADS,), "float32")
            decay = fragment((HEADS,), "float32")
            of_tile = fragment((HEADS,), "float32")

            s = T.truncdiv(x, splits)
            split = T.truncmod(x, splits)
            head = z * HEADS
            origin = left_padded * (pages * page_size - Lengths[s])
            stop = origin + Lengths[s]
            for h, d in parallel(HEADS, D_TILE):
                q[h, d] = T.if_then_else(d < D, Q[s, kv, T.min(head + h, group - 1), d], 0)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST)

            for turn in T.serial(T.truncdiv(width - split + splits - 1, splits)):
                block = Blocks[s, kv, turn * splits + split]
                if block >= 0 and block < T.ceildiv(stop, BLOCK):
                    first = T.max(origin, block * BLOCK)
                    end = T.min(stop, (block + 1) * BLOCK)
                    for step in T.serial(T.ceildiv(T.max(end - first, 0), KEYS)):
                        left = end - first - step * KEYS
                        for j in parallel(KEYS):
                            place[j] = T.min(first + step * KEYS + j, end - 1)
                        # Dividing a stored value hides it from the vectoriser's slow proofs.
                        for j in parallel(KEYS):
                            page = Table[s, T.truncdiv(place[j], page_size)]
                            offset = T.truncmod(place[j], page_size)
                            cell[j] = (page * page_size + offset) * kv_heads + kv
                        for j, d in parallel(KEYS, D_TILE):
                            k[j, d] = T.if_then_else(d < D, K[cell[j], d], 0)
                        for j, d in parallel(KEYS, DV_TILE):
                            v[j, d] = T.if_then_else(d < DV, V[cell[j], d], 0)

                        T.clear(logits)
                        T.gemm(q, k, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
                        for h, j in parallel(HEADS, KEYS):
                            logits[h, j] = T.if_then_else(j < left, logits[h, j] * scale, LOWEST)
                        softmax_step(logits, largest, total, decay, of_tile)
                        for h, d in parallel(HEADS, DV_TILE):
                            out[h, d] *= decay[h]
                        T.copy(logits, weights)
                        T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullCol)

            for h, d in parallel(HEADS, DV_TILE):
                if head + h < group and d < DV:
                    PartOut[split, s, kv, head + h, d] = out[h, d] / T.max(total[h], 1)
            for h in parallel(HEADS):
                if head + h < group:
                    PartLse[split, s, kv, head + h] = largest[h] + T.log2(total[h]) / LOG2_E

    return decode_split


def merge_kernel(config: Config):
    """A softmax over the splits, whose logits are their LSEs. An empty one has -inf."""
    dtype, DV, DV_TILE = config.dtype, config.value_dim, max(32, config.tiles[1])
    _, fragment, parallel = config.dialect
    rows, splits = T.dynamic("rows"), T.dynamic("splits")

    @T.prim_func
    def decode_merge(
        PartOut: T.Tensor((splits, rows, DV), "float32"),
        PartLse: T.Tensor((splits, rows), "float32"),
        Out: T.Tensor((rows, DV), dtype),
        Lse: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(rows, threads=32) as row:
            out = fragment((DV_TILE,), "float32")
            largest = T.alloc_local((1,), "float32")
            total = T.alloc_local((1,), "float32")

            largest[0] = LOWEST
            total[0] = 0
            T.fill(out, 0)
            for split in T.serial(splits):
                largest[0] = T.max(largest[0], PartLse[split, row])
            for split in T.serial(splits):
                weight = T.exp2((PartLse[split, row] - largest[0]) * LOG2_E)
                total[0] += weight
                for d in parallel(DV_TILE):
                    out[d] += weight * T.if_then_else(d < DV, PartOut[split, row, d], 0)
            for d in parallel(DV_TILE):
                if d < DV:
                    Out[row, d] = out[d] / T.max(total[0], 1)
            Lse[row] = largest[0] + T.log2(total[0]) / LOG2_E

    return decode_merge
