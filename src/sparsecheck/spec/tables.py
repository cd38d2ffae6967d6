"""What a kernel gets beside q, k, v and index lists: block masks and the tables of a cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.case import Case


def tables_of(case: Case) -> dict[str, NDArray[Any]]:
    """Those that the case has, by their names in `Tensors`. Each has a row for each sequence."""
    tables: dict[str, NDArray[Any]] = {}
    if not case.has_lists and case.operator.selects != "all":
        tables["block_mask"] = _block_mask(case)[:, :, 0] if case.cache else _block_mask(case)
    if case.cache:
        tables["cache_seqlens"] = np.array(case.k_lens)
        if case.cache.kind == "paged":
            tables["block_table"] = case.cache.block_table(case.k_lens)
    return tables


def _block_mask(case: Case) -> Flags:
    """[sequences, list heads, query tokens or blocks, key blocks], padded to the longest.

    Entries that stand for no token are dead memory: true where that holds junk, and else false.
    """
    size, step = case.selection.block_size, case.query_block
    shape = len(case.q_lens), case.list_heads, -(-max(case.q_lens) // step), case.most_blocks
    mask = np.full(shape, case.past_end != 0)
    for own, span in zip(mask, case.sequences(), strict=True):
        lists = case.selection.indices[span.queries][::step]
        blocks = span.blocks(size)
        own[:, : len(lists), blocks.start : blocks.stop] = False
        rows, heads, slots = np.nonzero((lists >= blocks.start) & (lists < blocks.stop))
        own[heads, rows, lists[rows, heads, slots]] = True
    return mask
