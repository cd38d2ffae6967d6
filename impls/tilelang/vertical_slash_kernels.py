"""MInference's pattern in TileLang: one kernel plans each block of queries, and one attends.

A *plan* is the key tiles that the diagonals give, and the columns that none of those tiles holds.
A *lane* is one query head of one sequence.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, TILE, Config
from sparsecheck.impls.tilelang.tiles import gather_macro, tile_macros

_BY_ROWS = T.GemmWarpPolicy.FullRow


def _symbols():
    return [T.dynamic(name) for name in ("plans", "diagonals", "columns")]


def plan_kernel(config: Config):
    """A program writes one plan. Each tile depends on the one before, so it has one thread."""
    (plans, diagonals, columns), lanes = _symbols(), T.dynamic("lanes")

    @T.prim_func
    def vertical_slash_plan(
        Diagonals: T.Tensor((lanes, diagonals), "int32"),  # descending
        Columns: T.Tensor((lanes, columns), "int32"),
        Starts: T.Tensor((plans, diagonals), "int32"),  # each key tile's first key
        Loose: T.Tensor((plans, columns), "int32"),  # the columns outside them
        Counts: T.Tensor((plans, 2), "int32"),  # of both
        blocks: T.int32,
        block_size: T.int32,
    ):
        with T.Kernel(plans, threads=1) as plan:
            reach = T.alloc_local((1,), "int32")
            tiles = T.alloc_local((1,), "int32")
            loose = T.alloc_local((1,), "int32")
            holders = T.alloc_local((1,), "int32")

            lane = T.truncdiv(plan, blocks)
            block_end = (T.truncmod(plan, blocks) + 1) * block_size
            reach[0] = 0
            tiles[0] = 0
            for slot in T.serial(diagonals):
                end = T.max(block_end - Diagonals[lane, slot], block_size)
                if Diagonals[lane, slot] < block_end and end > reach[0]:
                    is_apart = tiles[0] == 0 or end > reach[0] + block_size
                    reach[0] = T.if_then_else(is_apart, end, reach[0] + block_size)
                    Starts[plan, tiles[0]] = reach[0] - block_size
                    tiles[0] += 1

            loose[0] = 0
            for slot in T.serial(columns):
                column = Columns[lane, slot]
                holders[0] = 0
                for tile in T.serial(tiles[0]):
                    offset = column - Starts[plan, tile]
                    holders[0] += T.if_then_else(offset >= 0 and offset < block_size, 1, 0)
                if holders[0] == 0 and column < block_end:
                    Loose[plan, loose[0]] = column
                    loose[0] += 1
            Counts[plan, 0] = tiles[0]
            Counts[plan, 1] = loose[0]

    return vertical_slash_plan


def planned_forward_kernel(config: Config):
    """A program owns some tokens of one block, and gathers its plan's keys as one list."""
    dtype, D, DV = config.dtype, config.head_dim, config.value_dim
    D_TILE, DV_TILE, _ = config.tiles
    shared, fragment, parallel = config.dialect
    (load, _, softmax_step), gather = tile_macros(config), gather_macro(config)
    plans, diagonals, columns = _symbols()
    tokens, heads, cells = T.dynamic("tokens"), T.dynamic("heads"), T.dynamic("cells")

    @T.prim_func
    def vertical_slash_forward(
        Q: T.Tensor((tokens, heads, D), dtype),
        K: T.Tensor((cells, D), dtype),  # [batch, T, Hkv] as one axis
        V: T.Tensor((cells, DV), dtype),
        Owners: T.Tensor((plans, 5), "int32"),  # `vertical_slash` explains it
        Starts: T.Tensor((plans, diagonals), "int32"),
        Loose: T.Tensor((plans, columns), "int32"),
        Counts: T.Tensor((plans, 2), "int32"),
        Out: T.Tensor((tokens, heads, DV), dtype),
        Lse: T.Tensor((tokens, heads), "float32"),
        scale: T.float32,
        kv_heads: T.int32,
        block_size: T.int32,
    ):
        with T.Kernel(plans, T.ceildiv(block_size, TILE), threads=2 * TILE) as (plan, part):
            q = shared((TILE, D_TILE), dtype)
            k = shared((TILE, D_TILE), dtype)
            v = shared((TILE, DV_TILE), dtype)
            slot = shared((TILE,), "int32")
            key = shared((TILE,), "int32")
            cell = shared((TILE,), "int32")
            logits = fragment((TILE, TILE), "float32")
            weights = fragment((TILE, TILE), dtype)
            out = fragment((TILE, DV_TILE), "float32")
            largest = fragment((TILE,), "float32")
            total = fragment((TILE,), "float32")
            decay = fragment((TILE,), "float32")
            of_tile = fragment((TILE,), "float32")

            origin = Owners[plan, 0]
            token = Owners[plan, 1] + part * TILE
            head = Owners[plan, 2]
            rows = T.min(TILE, Owners[plan, 4] - part * TILE)
            in_tiles = Counts[plan, 0] * block_size
            listed = T.if_then_else(rows > 0, in_tiles + Counts[plan, 1], 0)
            load(q, Q, origin + token, head, rows)
            T.fill(out, 0)
            T.fill(total, 0)
            T.fill(largest, LOWEST)

            for step in T.serial(T.ceildiv(listed, TILE)):
                for j in parallel(TILE):
                    slot[j] = step * TILE + j
                # Dividing a stored value hides it from the vectoriser's slow proofs.
                for j in parallel(TILE):
                    tile = T.truncdiv(slot[j], block_size)
                    key[j] = T.if_then_else(
                        slot[j] < in_tiles,
                        Starts[plan, tile] + T.truncmod(slot[j], block_size),
                        T.if_then_else(slot[j] < listed, Loose[plan, slot[j] - in_tiles], tokens),
                    )
                for j in parallel(TILE):
                    cell[j] = T.if_then_else(
                        key[j] < token + rows, (origin + key[j]) * kv_heads + Owners[plan, 3], -1
                    )
                gather(k, K, cell, 0)
                gather(v, V, cell, 0)
                T.clear(logits)
                T.gemm(q, k, logits, transpose_B=True, policy=_BY_ROWS)
                for i, j in parallel(TILE, TILE):
                    logits[i, j] = T.if_then_else(key[j] <= token + i, logits[i, j] * scale, LOWEST)
                softmax_step(logits, largest, total, decay, of_tile)
                for i, d in parallel(TILE, DV_TILE):
                    out[i, d] *= decay[i]
                T.copy(logits, weights)
                T.gemm(weights, v, out, policy=_BY_ROWS)

            for i, d in parallel(TILE, DV_TILE):
                if i < rows and d < DV:
                    Out[origin + token + i, head, d] = out[i, d] / T.max(total[i], 1)
            for i in parallel(TILE):
                if i < rows:
                    Lse[origin + token + i, head] = largest[i] + T.log2(total[i]) / LOG2_E

    return vertical_slash_forward
