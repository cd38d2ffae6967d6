"""Attention over gathered latent keys in TileLang. `cell_kernels` explains the lists of cells.

A program owns some heads of one query. No warp group has registers for 64 heads of 512 channels,
so the warps share out the columns of each product, and the weights pass through shared memory.

A key is two tiles: the latent one, a power of two that covers the values, and the rest.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.cell_kernels import STEP, cell_macro
from sparsecheck.impls.tilelang.config import HEADS, LOG2_E, LOWEST, MOVES_REGISTERS, TILE, Config
from sparsecheck.impls.tilelang.tiles import gather_macro, weights_macro

MOST_LATENT = 512  # channels
ROPE = 64  # the most channels that are not values
_THREADS = 128
_BY_COLUMNS = T.GemmWarpPolicy.FullCol


def _latent_tile(config: Config) -> int:
    return max(64, config.tiles[1])


def _head_macros(config: Config):
    """Sources and targets are [lists, group, channels]."""
    _, _, parallel = config.dialect

    @T.macro
    def load_heads(tile, source, owner, head, channel):
        """Spare rows repeat the last head, since conditional loads wait for each other."""
        for h, d in parallel(tile.shape[0], tile.shape[1]):
            tile[h, d] = T.if_then_else(
                channel + d < source.shape[2],
                source[owner, T.min(head + h, source.shape[1] - 1), channel + d],
                0,
            )

    @T.macro
    def store_heads(tile, factor, target, owner, head, channel):
        for h, d in parallel(tile.shape[0], tile.shape[1]):
            if head + h < target.shape[1] and channel + d < target.shape[2]:
                target[owner, head + h, channel + d] = tile[h, d] * factor

    return load_heads, store_heads


def forward_kernel(config: Config):
    """The splits take the steps of a list in turn, and each has its own results.

    Two warp groups multiply, and with `specialize` two more only load, which is an eighth faster.
    ptxas then allows an instruction 128 registers, so each latent tile comes in two halves.
    """
    dtype, D, DV, HALF = config.dtype, config.head_dim, config.value_dim, _latent_tile(config) // 2
    # 64 heads make a warp group's product. With two stages of keys, they fill shared memory.
    ROWS, KEYS = 64 if config.on_gpu else HEADS, STEP
    shared, fragment, parallel = config.dialect
    (load_heads, _), load_keys = _head_macros(config), cell_macro(config)
    into_weights = weights_macro(config)
    lists, group, cells = T.dynamic("lists"), T.dynamic("group"), T.dynamic("cells")
    steps, splits = T.dynamic("steps"), T.dynamic("splits")

    @T.macro
    def store_half(out, spent, total, Out, split, owner, head, channel):
        """Through the shared tile `spent` if that has Out's dtype, so that the stores are wide."""
        for h, d in parallel(ROWS, HALF):
            out[h, d] *= 1 / T.max(total[h], 1)  # only an empty row has a smaller total
        if not config.in_parts:
            T.copy(out, spent)
        for h, d in parallel(ROWS, HALF):
            if head + h < group and channel + d < DV:
                Out[split, owner, head + h, channel + d] = (out if config.in_parts else spent)[h, d]

    @T.prim_func
    def mla_forward(
        Q: T.Tensor((lists, group, D), dtype),
        KV: T.Tensor((cells, D), dtype),
        Cells: T.Tensor((lists, steps, KEYS), "int32"),
        Steps: T.Tensor((lists,), "int32"),  # that are filled
        Out: T.Tensor((splits, lists, group, DV), "float32" if config.in_parts else dtype),
        Lse: T.Tensor((splits, lists, group), "float32"),
        scale: T.float32,
    ):
        # The tiles of one list's heads are neighbours, so that L2 serves all but the first.
        with T.Kernel(lists * T.ceildiv(group, ROWS), splits, threads=256) as (x, split):
            q_low = shared((ROWS, HALF), dtype)
            q_high = shared((ROWS, HALF), dtype)
            q_rope = shared((ROWS, ROPE), dtype)
            k_low = shared((KEYS, HALF), dtype)
            k_high = shared((KEYS, HALF), dtype)
            k_rope = shared((KEYS, ROPE), dtype)
            weights = shared((ROWS, KEYS), dtype)
            cell = (shared if config.specializes else fragment)((KEYS,), "int32")
            logits = fragment((ROWS, KEYS), "float32")  # in base 2
            sums = fragment((ROWS, KEYS), "float32")  # summing across warps can wait for the end
            out_low = fragment((ROWS, HALF), "float32")
            out_high = fragment((ROWS, HALF), "float32")
            largest = fragment((ROWS,), "float32")
            total = fragment((ROWS,), "float32")
            decay = fragment((ROWS,), "float32")
            of_tile = fragment((ROWS,), "float32")
            if config.specializes and MOVES_REGISTERS:
                T.annotate_producer_reg_dealloc(40)
                T.annotate_consumer_reg_alloc(216)

            owner = T.truncdiv(x, T.ceildiv(group, ROWS))
            head = T.truncmod(x, T.ceildiv(group, ROWS)) * ROWS
            load_heads(q_low, Q, owner, head, 0)
            load_heads(q_high, Q, owner, head, HALF)
            load_heads(q_rope, Q, owner, head, 2 * HALF)
            T.fill(out_low, 0)
            T.fill(out_high, 0)
            T.fill(sums, 0)
            T.fill(largest, LOWEST / 2)

            turns = T.truncdiv(Steps[owner] - split + splits - 1, splits)
            for turn in T.Pipelined(turns, num_stages=config.stages(2)):
                load_keys(k_low, KV, Cells, owner, turn * splits + split, 0)
                load_keys(k_high, KV, Cells, owner, turn * splits + split, HALF)
                load_keys(k_rope, KV, Cells, owner, turn * splits + split, 2 * HALF)
                if config.specializes:  # TileLang does so only where the copy engine has a part
                    T.copy(Cells[owner, turn * splits + split, :], cell)
                else:
                    for j in parallel(KEYS):
                        cell[j] = Cells[owner, turn * splits + split, j]
                T.clear(logits)
                T.gemm(q_low, k_low, logits, transpose_B=True, policy=_BY_COLUMNS)
                T.gemm(q_high, k_high, logits, transpose_B=True, policy=_BY_COLUMNS)
                T.gemm(q_rope, k_rope, logits, transpose_B=True, policy=_BY_COLUMNS)
                for h, j in parallel(ROWS, KEYS):
                    logits[h, j] = T.if_then_else(
                        cell[j] >= 0, logits[h, j] * (scale * LOG2_E), LOWEST
                    )
                into_weights(logits, largest, decay, of_tile)
                T.copy(logits, weights)
                for h, d in parallel(ROWS, HALF):
                    out_low[h, d] *= decay[h]
                    out_high[h, d] *= decay[h]
                T.gemm(weights, k_low, out_low, policy=_BY_COLUMNS)
                T.gemm(weights, k_high, out_high, policy=_BY_COLUMNS)
                # It hands a whole stage back after the last read of `cell`, so one must come here.
                for h, j in parallel(ROWS, KEYS):
                    sums[h, j] = sums[h, j] * decay[h] + T.if_then_else(
                        cell[j] >= 0, logits[h, j], 0
                    )

            T.reduce_sum(sums, total, dim=1)
            store_half(out_low, q_low, total, Out, split, owner, head, 0)
            store_half(out_high, q_high, total, Out, split, owner, head, HALF)
            for h in parallel(ROWS):
                if head + h < group:
                    Lse[split, owner, head + h] = (largest[h] + T.log2(total[h])) / LOG2_E

    return mla_forward


def sparse_backward_kernel(config: Config):
    """Any query may name any key, so the keys' gradients are summed by atomics."""
    dtype, D, DV, LATENT = config.dtype, config.head_dim, config.value_dim, _latent_tile(config)
    shared, fragment, parallel = config.dialect
    (load_heads, store_heads), gather = _head_macros(config), gather_macro(config)
    lists, group, cells, slots = map(T.dynamic, ("lists", "group", "cells", "slots"))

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
                # TileLang 0.1.8 widens every address but an atomic's.
                T.atomic_add(target[T.cast(cell[j], "int64"), channel + d], tile[j, d])

    @T.prim_func
    def sparse_mla_backward(
        Q: T.Tensor((lists, group, D), dtype),
        KV: T.Tensor((cells, D), dtype),
        Cells: T.Tensor((lists, slots), "int32"),
        Steps: T.Tensor((lists,), "int32"),
        GradOut: T.Tensor((lists, group, DV), dtype),
        Lse: T.Tensor((lists, group), "float32"),
        Delta: T.Tensor((lists, group), "float32"),
        GradQ: T.Tensor((lists, group, D), dtype),
        GradKV: T.Tensor((cells, D), "float32"),  # filled with zeros
        scale: T.float32,
    ):
        with T.Kernel(lists, T.ceildiv(group, HEADS), threads=_THREADS) as (owner, z):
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

            head = z * HEADS
            load_heads(q, Q, owner, head, 0)
            load_heads(q_rope, Q, owner, head, LATENT)
            load_heads(grad_out, GradOut, owner, head, 0)
            for h in parallel(HEADS):
                lse[h] = T.if_then_else(head + h < group, Lse[owner, head + h], 0)
                delta[h] = T.if_then_else(head + h < group, Delta[owner, head + h], 0)
            T.fill(grad_q, 0)
            T.fill(grad_q_rope, 0)

            for step in T.serial(Steps[owner] * (STEP // TILE)):
                for j in parallel(TILE):
                    cell[j] = Cells[owner, step * TILE + j]
                gather(k, KV, cell, 0)
                gather(k_rope, KV, cell, LATENT)
                T.clear(p)
                T.gemm(q, k, p, transpose_B=True, policy=_BY_COLUMNS)
                T.gemm(q_rope, k_rope, p, transpose_B=True, policy=_BY_COLUMNS)
                T.clear(grad_p)
                T.gemm(grad_out, k, grad_p, transpose_B=True, policy=_BY_COLUMNS)
                for h, j in parallel(HEADS, TILE):
                    is_live = T.And(cell[j] >= 0, head + h < group)
                    p[h, j] = T.if_then_else(
                        is_live, T.exp2((p[h, j] * scale - lse[h]) * LOG2_E), 0
                    )
                    grad_p[h, j] = T.if_then_else(is_live, p[h, j] * (grad_p[h, j] - delta[h]), 0)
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

            store_heads(grad_q, scale, GradQ, owner, head, 0)
            store_heads(grad_q_rope, scale, GradQ, owner, head, LATENT)

    return sparse_mla_backward
