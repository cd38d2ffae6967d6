"""List the keys of decoding and of MLA beforehand, so that their loops only copy and multiply.

A *cell* is a row of KV [key tokens × Hkv, D]. There is a list for each query and KV head, cut into
steps: Cells is [lists, steps, STEP], of which a list fills the first Steps[list].

TileLang copies ahead only without a condition, and a key that is not listed may hold NaN. So a
slot that names no key holds -1 - cell, for some cell that its list does name.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import Config

STEP = 64
_AT_ONCE = 4  # steps of a cache in a program
_SLOTS = 4  # of a selection in a program


def cell_macro(config: Config):
    _, _, parallel = config.dialect

    @T.macro
    def load_cells(tile, source, Cells, owner, step, channel):
        """From `channel` on. In strips of 64 channels, a thread copies from few keys."""
        for strip, j, d in parallel(
            T.ceildiv(tile.shape[1], 64), tile.shape[0], min(64, tile.shape[1])
        ):
            tile[j, strip * 64 + d] = T.if_then_else(
                channel + strip * 64 + d < source.shape[1],
                source[
                    T.max(Cells[owner, step, j], -1 - Cells[owner, step, j]),
                    channel + strip * 64 + d,
                ],
                0,
            )

    return load_cells


def listed_cells_kernel(config: Config):
    _, fragment, parallel = config.dialect
    queries, kv_heads, slots, steps = map(T.dynamic, ("queries", "kv_heads", "slots", "steps"))

    @T.prim_func
    def listed_cells(
        Indices: T.Tensor((queries, kv_heads, slots), "int32"),
        Ranges: T.Tensor((queries, 2), "int32"),  # the keys that a query may name
        Cells: T.Tensor((queries, kv_heads, steps, STEP), "int32"),
        Steps: T.Tensor((queries, kv_heads), "int32"),
    ):
        with T.Kernel(queries, kv_heads, threads=STEP) as (i, kv):
            ends = fragment((STEP,), "int32")
            named = fragment((STEP,), "int32")
            filled = fragment((1,), "int32")
            spare = fragment((1,), "int32")

            T.fill(ends, 0)
            T.fill(named, 0)
            for step in T.serial(steps):
                for j in parallel(STEP):
                    slot = step * STEP + j
                    index = Indices[i, kv, T.min(slot, slots - 1)]
                    Cells[i, kv, step, j] = -1
                    if slot < slots and index >= 0 and index < Ranges[i, 1] - Ranges[i, 0]:
                        Cells[i, kv, step, j] = (Ranges[i, 0] + index) * kv_heads + kv
                        ends[j] = step + 1
                        named[j] = Cells[i, kv, step, j]
            T.reduce_max(ends, filled, dim=0, clear=True)
            T.reduce_max(named, spare, dim=0, clear=True)
            Steps[i, kv] = filled[0]
            for step in T.serial(filled[0]):
                for j in parallel(STEP):
                    if Cells[i, kv, step, j] < 0:
                        Cells[i, kv, step, j] = -1 - spare[0]

    return listed_cells


def cached_cells_kernel(config: Config):
    """A padded cache is a paged one with a single page for each sequence."""
    _, _, parallel = config.dialect
    batch, kv_heads, pages = T.dynamic("batch"), T.dynamic("kv_heads"), T.dynamic("pages")
    steps = T.dynamic("steps")

    @T.prim_func
    def cached_cells(
        Lengths: T.Tensor((batch,), "int32"),
        Table: T.Tensor((batch, pages), "int32"),
        Cells: T.Tensor((batch, kv_heads, steps, STEP), "int32"),
        Steps: T.Tensor((batch, kv_heads), "int32"),
        page_size: T.int32,
        left_padded: T.int32,
    ):
        with T.Kernel(batch, kv_heads, T.ceildiv(steps, _AT_ONCE), threads=STEP) as (s, kv, z):
            filled = T.ceildiv(Lengths[s], STEP)
            origin = left_padded * (pages * page_size - Lengths[s])
            Steps[s, kv] = filled
            for step in T.serial(z * _AT_ONCE, T.min(filled, (z + 1) * _AT_ONCE)):
                for j in parallel(STEP):
                    key = step * STEP + j
                    place = origin + T.min(key, Lengths[s] - 1)
                    page = Table[s, T.truncdiv(place, page_size)]
                    cell = (page * page_size + T.truncmod(place, page_size)) * kv_heads + kv
                    Cells[s, kv, step, j] = T.if_then_else(key < Lengths[s], cell, -1 - cell)

    return cached_cells


def selected_cells_kernel(config: Config):
    """Each selected block that holds keys gets `parts` steps, of at most STEP lanes."""
    _, fragment, parallel = config.dialect
    batch, kv_heads, pages = T.dynamic("batch"), T.dynamic("kv_heads"), T.dynamic("pages")
    width, steps, lanes = T.dynamic("width"), T.dynamic("steps"), T.dynamic("lanes")

    def holds_keys(block, origin, stop, size):
        is_inside = T.And(block >= T.truncdiv(origin, size), block <= T.truncdiv(stop - 1, size))
        return T.And(is_inside, origin < stop)

    @T.prim_func
    def selected_cells(
        Lengths: T.Tensor((batch,), "int32"),
        Table: T.Tensor((batch, pages), "int32"),
        Blocks: T.Tensor((batch, kv_heads, width), "int32"),
        Cells: T.Tensor((batch, kv_heads, steps, lanes), "int32"),
        Steps: T.Tensor((batch, kv_heads), "int32"),
        page_size: T.int32,
        left_padded: T.int32,
        size: T.int32,  # of a block
        parts: T.int32,
    ):
        with T.Kernel(batch, kv_heads, T.ceildiv(width, _SLOTS), threads=STEP) as (s, kv, z):
            counts = fragment((STEP,), "int32")
            earlier = fragment((1,), "int32")
            step = T.alloc_local((1,), "int32")

            origin = left_padded * (pages * page_size - Lengths[s])
            stop = origin + Lengths[s]
            T.fill(counts, 0)
            for turn in T.serial(T.ceildiv(z * _SLOTS, STEP)):
                for j in parallel(STEP):
                    other = Blocks[s, kv, T.min(turn * STEP + j, width - 1)]
                    if turn * STEP + j < z * _SLOTS and holds_keys(other, origin, stop, size):
                        counts[j] += parts
            T.reduce_sum(counts, earlier, dim=0)

            step[0] = earlier[0]
            for slot in T.serial(z * _SLOTS, T.min(width, (z + 1) * _SLOTS)):
                block = Blocks[s, kv, slot]
                if holds_keys(block, origin, stop, size):
                    first = T.max(origin, block * size)
                    end = T.min(stop, (block + 1) * size)
                    for part in T.serial(parts):
                        for j in parallel(STEP):
                            key = first + part * lanes + j
                            place = T.min(key, end - 1)
                            page = Table[s, T.truncdiv(place, page_size)]
                            cell = (page * page_size + T.truncmod(place, page_size)) * kv_heads + kv
                            if j < lanes:
                                listed = T.if_then_else(key < end, cell, -1 - cell)
                                Cells[s, kv, step[0] + part, j] = listed
                    step[0] += parts
            if (z + 1) * _SLOTS >= width:
                Steps[s, kv] = step[0]

    return selected_cells
