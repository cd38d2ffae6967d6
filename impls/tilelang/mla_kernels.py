"""Attention over gathered latent keys in TileLang. A *cell* is a row of KV, and -1 is none.

A program owns some heads of one query. One warp has no registers for 512 channels, so four share
out the columns of each product, and the weights pass between them through shared memory.

A key is two tiles: the latent one, a power of two that covers the values, and the rest.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, LOWEST, TILE, Config
from sparsecheck.impls.tilelang.tiles import gather_macro, tile_macros

MOST_LATENT = 512  # channels
ROPE = 64  # the most channels that are not values
_THREADS = 128
_BY_COLUMNS = T.GemmWarpPolicy.FullCol


def _latent_tile(config: Config) -> int:
    return max(64, config.tiles[1])


def _listed_cells(Indices, Ranges, token, kv, kv_heads):
    """The cell in a slot of an index list."""

    def cell_at(slot):
        index = T.if_then_else(slot < Indices.shape[2], Indices[token, kv, slot], -1)
        is_visible = T.And(index >= 0, index < Ranges[token, 1] - Ranges[token, 0])
        return T.if_then_else(is_visible, (Ranges[token, 0] + index) * kv_heads + kv, -1)

    return cell_at


def _cached_cells(Bounds, Table, s, kv, kv_heads, page_size):
    """The cell of a sequence's key in a paged cache."""

    def cell_at(key):
        place = Bounds[s, 0] + key
        row = Table[s, T.truncdiv(place, page_size)] * page_size + T.truncmod(place, page_size)
        return T.if_then_else(place < Bounds[s, 1], row * kv_heads + kv, -1)

    return cell_at


def _head_macros(config: Config):
    """Sources and targets are [(query, head) rows, channels]."""
    _, _, parallel = config.dialect

    @T.macro
    def load_heads(tile, source, first, held, channel):
        for h, d in parallel(HEADS, tile.shape[1]):
            tile[h, d] = T.if_then_else(
                h < held and channel + d < source.shape[1], source[first + h, channel + d], 0
            )

    @T.macro
    def store_heads(tile, factor, target, first, held, channel):
        for h, d in parallel(HEADS, tile.shape[1]):
            if h < held and channel + d < target.shape[1]:
                target[first + h, channel + d] = tile[h, d] * factor

    return load_heads, store_heads


def _attend_macro(config: Config):
    dtype, DV, LATENT = config.dtype, config.value_dim, _latent_tile(config)
    shared, fragment, parallel = config.dialect
    (_, _, softmax_step), gather = tile_macros(config), gather_macro(config)
    load_heads, _ = _head_macros(config)

    @T.macro
    def attend(Q, KV, Out, Lse, scale, first, held, cell_at, length, split, splits):
        """Of `length` keys, the splits take tiles in turn. Each split has its own results."""
        q = shared((HEADS, LATENT), dtype)
        q_rope = shared((HEADS, ROPE), dtype)
        k = shared((TILE, LATENT), dtype)
        k_rope = shared((TILE, ROPE), dtype)
        weights = shared((HEADS, TILE), dtype)
        cell = shared((TILE,), "int32")
        logits = fragment((HEADS, TILE), "float32")
        out = fragment((HEADS, LATENT), "float32")
        largest = fragment((HEADS,), "float32")
        total = fragment((HEADS,), "float32")
        decay = fragment((HEADS,), "float32")
        of_tile = fragment((HEADS,), "float32")

        load_heads(q, Q, first, held, 0)
        load_heads(q_rope, Q, first, held, LATENT)
        T.fill(out, 0)
        T.fill(total, 0)
        T.fill(largest, LOWEST)

        for turn in T.serial(T.truncdiv(T.ceildiv(length, TILE) - split + splits - 1, splits)):
            for j in parallel(TILE):
                cell[j] = cell_at((turn * splits + split) * TILE + j)
            gather(k, KV, cell, 0)
            gather(k_rope, KV, cell, LATENT)
            T.clear(logits)
            T.gemm(q, k, logits, transpose_B=True, policy=_BY_COLUMNS)
            T.gemm(q_rope, k_rope, logits, transpose_B=True, policy=_BY_COLUMNS)
            for h, j in parallel(HEADS, TILE):
                logits[h, j] = T.if_then_else(cell[j] >= 0, logits[h, j] * scale, LOWEST)
            softmax_step(logits, largest, total, decay, of_tile)
            for h, d in parallel(HEADS, LATENT):
                out[h, d] *= decay[h]
            for h, j in parallel(HEADS, TILE):
                weights[h, j] = logits[h, j]
            T.gemm(weights, k, out, policy=_BY_COLUMNS)

        # The largest weight is 1, so only an empty row has a smaller total.
        row = split * Q.shape[0] + first
        for h, d in parallel(HEADS, LATENT):
            if h < held and d < DV:
                Out[row + h, d] = out[h, d] / T.max(total[h], 1)
        for h in parallel(HEADS):
            if h < held:
                Lse[row + h] = largest[h] + T.log2(total[h]) / LOG2_E

    return attend


def sparse_forward_kernel(config: Config):
    dtype, D, DV, attend = config.dtype, config.head_dim, config.value_dim, _attend_macro(config)
    rows, cells, queries = T.dynamic("rows"), T.dynamic("cells"), T.dynamic("queries")
    kv_heads, slots = T.dynamic("kv_heads"), T.dynamic("slots")

    @T.prim_func
    def sparse_mla_forward(
        Q: T.Tensor((rows, D), dtype),
        KV: T.Tensor((cells, D), dtype),
        Indices: T.Tensor((queries, kv_heads, slots), "int32"),
        Ranges: T.Tensor((queries, 2), "int32"),  # the keys that a query may name
        Out: T.Tensor((rows, DV), dtype),
        Lse: T.Tensor((rows,), "float32"),
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(queries, kv_heads, T.ceildiv(group, HEADS), threads=_THREADS) as (i, kv, z):
            first = (i * kv_heads + kv) * group + z * HEADS
            cell_at = _listed_cells(Indices, Ranges, i, kv, kv_heads)
            attend(Q, KV, Out, Lse, scale, first, group - z * HEADS, cell_at, slots, 0, 1)

    return sparse_mla_forward


def cache_split_kernel(config: Config):
    """A padded cache is a paged one with a single page for each sequence."""
    dtype, D, DV, attend = config.dtype, config.head_dim, config.value_dim, _attend_macro(config)
    rows, cells, parts = T.dynamic("rows"), T.dynamic("cells"), T.dynamic("parts")
    batch, pages = T.dynamic("batch"), T.dynamic("pages")

    @T.prim_func
    def mla_decode_split(
        Q: T.Tensor((rows, D), dtype),
        KV: T.Tensor((cells, D), dtype),
        Bounds: T.Tensor((batch, 2), "int32"),  # the places of the first key, and past the last
        Table: T.Tensor((batch, pages), "int32"),
        PartOut: T.Tensor((parts, DV), "float32"),  # [splits, rows] as one axis
        PartLse: T.Tensor((parts,), "float32"),
        scale: T.float32,
        group: T.int32,
        kv_heads: T.int32,
        page_size: T.int32,
        splits: T.int32,
    ):
        head_tiles = T.ceildiv(group, HEADS)
        with T.Kernel(batch * splits, kv_heads, head_tiles, threads=_THREADS) as (x, kv, z):
            s = T.truncdiv(x, splits)
            split = T.truncmod(x, splits)
            first = (s * kv_heads + kv) * group + z * HEADS
            held = group - z * HEADS
            length = Bounds[s, 1] - Bounds[s, 0]
            cell_at = _cached_cells(Bounds, Table, s, kv, kv_heads, page_size)
            attend(Q, KV, PartOut, PartLse, scale, first, held, cell_at, length, split, splits)

    return mla_decode_split


def sparse_backward_kernel(config: Config):
    """Any query may name any key, so the keys' gradients are summed by atomics."""
    dtype, D, DV, LATENT = config.dtype, config.head_dim, config.value_dim, _latent_tile(config)
    shared, fragment, parallel = config.dialect
    (load_heads, store_heads), gather = _head_macros(config), gather_macro(config)
    rows, cells, queries = T.dynamic("rows"), T.dynamic("cells"), T.dynamic("queries")
    kv_heads, slots = T.dynamic("kv_heads"), T.dynamic("slots")

    @T.macro
    def find_key_gradient(grad_k, grad_logits, q, scale):
        T.clear(grad_k)
        T.gemm(grad_logits, q, grad_k, transpose_A=True, policy=_BY_COLUMNS)
        for j, d in parallel(TILE, grad_k.shape[1]):
            grad_k[j, d] *= scale

    @T.macro
    def scatter(tile, target, cell, channel):
        for j, d in parallel(TILE, tile.shape[1]):
            if cell[j] >= 0 and channel + d < D:
                T.atomic_add(target[cell[j], channel + d], tile[j, d])

    @T.prim_func
    def sparse_mla_backward(
        Q: T.Tensor((rows, D), dtype),
        KV: T.Tensor((cells, D), dtype),
        Indices: T.Tensor((queries, kv_heads, slots), "int32"),
        Ranges: T.Tensor((queries, 2), "int32"),
        GradOut: T.Tensor((rows, DV), dtype),
        Lse: T.Tensor((rows,), "float32"),
        Delta: T.Tensor((rows,), "float32"),
        GradQ: T.Tensor((rows, D), dtype),
        GradKV: T.Tensor((cells, D), "float32"),  # filled with zeros
        scale: T.float32,
        group: T.int32,
    ):
        with T.Kernel(queries, kv_heads, T.ceildiv(group, HEADS), threads=_THREADS) as (i, kv, z):
            q = shared((HEADS, LATENT), dtype)
            q_rope = shared((HEADS, ROPE), dtype)
            grad_out = shared((HEADS, LATENT), dtype)
            k = shared((TILE, LATENT), dtype)
            k_rope = shared((TILE, ROPE), dtype)
            weights = shared((HEADS, TILE), dtype)
            grad_logits = shared((HEADS, TILE), dtype)
            cell = shared((TILE,), "int32")
            lse = shared((HEADS,), "float32")
            delta = shared((HEADS,), "float32")
            p = fragment((HEADS, TILE), "float32")
            grad_p = fragment((HEADS, TILE), "float32")
            grad_q = fragment((HEADS, LATENT), "float32")
            grad_q_rope = fragment((HEADS, ROPE), "float32")
            grad_k = fragment((TILE, LATENT), "float32")
            grad_k_rope = fragment((TILE, ROPE), "float32")

            first = (i * kv_heads + kv) * group + z * HEADS
            held = group - z * HEADS
            cell_at = _listed_cells(Indices, Ranges, i, kv, kv_heads)
            load_heads(q, Q, first, held, 0)
            load_heads(q_rope, Q, first, held, LATENT)
            load_heads(grad_out, GradOut, first, held, 0)
            for h in parallel(HEADS):
                lse[h] = T.if_then_else(h < held, Lse[first + h], 0)
                delta[h] = T.if_then_else(h < held, Delta[first + h], 0)
            T.fill(grad_q, 0)
            T.fill(grad_q_rope, 0)

            for step in T.serial(T.ceildiv(slots, TILE)):
                for j in parallel(TILE):
                    cell[j] = cell_at(step * TILE + j)
                gather(k, KV, cell, 0)
                gather(k_rope, KV, cell, LATENT)
                T.clear(p)
                T.gemm(q, k, p, transpose_B=True, policy=_BY_COLUMNS)
                T.gemm(q_rope, k_rope, p, transpose_B=True, policy=_BY_COLUMNS)
                T.clear(grad_p)
                T.gemm(grad_out, k, grad_p, transpose_B=True, policy=_BY_COLUMNS)
                for h, j in parallel(HEADS, TILE):
                    p[h, j] = T.if_then_else(
                        cell[j] >= 0, T.exp2((p[h, j] * scale - lse[h]) * LOG2_E), 0
                    )
                    grad_p[h, j] = T.if_then_else(
                        cell[j] >= 0, p[h, j] * (grad_p[h, j] - delta[h]), 0
                    )
                for h, j in parallel(HEADS, TILE):
                    weights[h, j] = p[h, j]
                    grad_logits[h, j] = grad_p[h, j]
                T.gemm(grad_logits, k, grad_q, policy=_BY_COLUMNS)
                T.gemm(grad_logits, k_rope, grad_q_rope, policy=_BY_COLUMNS)

                find_key_gradient(grad_k, grad_logits, q, scale)
                T.gemm(weights, grad_out, grad_k, transpose_A=True, policy=_BY_COLUMNS)
                scatter(grad_k, GradKV, cell, 0)
                find_key_gradient(grad_k_rope, grad_logits, q_rope, scale)
                scatter(grad_k_rope, GradKV, cell, LATENT)

            store_heads(grad_q, scale, GradQ, first, held, 0)
            store_heads(grad_q_rope, scale, GradQ, first, held, LATENT)

    return sparse_mla_backward
