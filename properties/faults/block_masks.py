"""Faults in how a block mask is read."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.spec.lay_out import padded_mask

MASKS = "block masks"
_BOTH, _1D, _2D = ("mask",), ("token mask",), ("tile mask",)


@fault(MASKS, "blocks", "every sequence uses the mask of the first", needs=_BOTH)
def first_sequence_mask(blocks: Any, at: HeadModel) -> Any:
    """A longer sequence reads the first one's padding too."""
    rows = np.arange(len(blocks)) // at.blocks.query_block
    return padded_mask(at.case, at.blocks)[0, at.number, rows, : blocks.shape[1]]


@fault(MASKS, "mask_rows", "16 tokens share the mask row of the first of them", needs=_1D)
def row_shared_by_a_tile(rows: Any, at: HeadModel) -> Any:
    return rows - (rows - at.span.queries.start) % 16


@fault(MASKS, "mask_rows", "mask rows are counted from the first key, not query", needs=_BOTH)
def rows_by_position(rows: Any, at: HeadModel) -> Any:
    return np.clip(at.position, 0, at.span.q_len - 1) + at.span.queries.start


@fault(MASKS, "mask_head", "every head uses the mask of head 0", needs=_BOTH)
def first_head_mask(head: Any, at: HeadModel) -> Any:
    return 0


@fault(MASKS, "mask_head", "a group shares the mask of its first head", needs=_2D)
def mask_shared_by_a_group(head: Any, at: HeadModel) -> Any:
    return head - head % at.problem.group


@fault(MASKS, "mask_head", "the mask is indexed by the KV head, not the query head", needs=_2D)
def mask_by_kv_head(head: Any, at: HeadModel) -> Any:
    return head // at.problem.group


@fault(MASKS, "blocks", "the mask is transposed", needs=_2D)
def mask_transposed(blocks: Any, at: HeadModel) -> Any:
    tiles = blocks[:: at.size]
    side = max(tiles.shape)
    square = np.pad(tiles, [(0, side - n) for n in tiles.shape])
    return square.T[np.arange(len(blocks)) // at.size, : blocks.shape[1]]


@fault(MASKS, "blocks", "the query's own block is attended whatever the mask says", needs=_BOTH)
def own_block_forced(blocks: Any, at: HeadModel) -> Any:
    return blocks | (np.arange(blocks.shape[1]) == at.position[:, None] // at.size)


@fault(MASKS, "blocks", "a tile attends each block that any of its 16 rows selects", needs=_1D)
def union_of_a_tile(blocks: Any, at: HeadModel) -> Any:
    starts = np.arange(0, len(blocks), 16)
    return np.logical_or.reduceat(blocks, starts)[np.arange(len(blocks)) // 16]


@fault(MASKS, "copies", "the key loop's end lacks the past length, Tk - Tq", needs=_BOTH)
def loop_without_past(copies: Any, at: HeadModel) -> Any:
    return copies * (at.keys // at.size <= np.arange(at.span.q_len)[:, None] // at.size)


@fault(MASKS, "copies", "only the last block of a tile has a causal mask", needs=_2D)
def causal_in_last_block(copies: Any, at: HeadModel) -> Any:
    tile_ends = np.minimum(np.arange(at.span.q_len) // at.size * at.size + at.size, at.span.q_len)
    is_earlier = at.keys // at.size < at.last_key[tile_ends - 1, None] // at.size
    return np.where(is_earlier, at.selected * at.exists, copies)
