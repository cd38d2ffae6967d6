"""Which keys each query sees, cut into tiles whose cost follows the selection and not T²."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers, first_index
from sparsecheck.spec.case import Case, Span
from sparsecheck.spec.errors import InputError

TILE_PAIRS = 2**15  # query-key pairs in a tile: its float64 temporaries stay in cache
TILE_ROWS = 128  # with fewer, gathering a tile's keys costs more than attending to them


class Tile(NamedTuple):
    """Whole softmax rows: some query tokens of one sequence, and every key that they see."""

    tokens: Integers  # [n], from the sequence's start; each sees at least one key
    keys: Integers  # [m], likewise
    copies: Floats  # [n, m], how often the token attends the key; 0 if it does not
    heads: slice  # those of the GQA group for which that holds

    @property
    def members(self) -> int:
        return int(self.heads.stop - self.heads.start)


def tiles(case: Case, span: Span, kv_head: int) -> Iterator[Tile]:
    lists = case.list_heads // case.kv_heads
    members = case.group // lists
    for number in range(lists):
        heads = slice(number * members, (number + 1) * members)
        yield from _tiles_of_list(case, span, kv_head * lists + number, heads)


def _tiles_of_list(case: Case, span: Span, list_head: int, heads: slice) -> Iterator[Tile]:
    size, members = case.selection.block_size, heads.stop - heads.start
    blocks, last_key = _visible_blocks(case, span, list_head)
    seeing = np.flatnonzero((blocks >= 0).any(axis=1))
    if not len(seeing):
        return
    keys_each = min(span.k_len, int((blocks >= 0).sum(axis=1).max()) * size)
    step = max(1, max(TILE_ROWS, TILE_PAIRS // keys_each) // members)
    if span.k_len > 4 * keys_each and case.query_block == 1:
        step = min(step, max(1, 32 // members))  # neighbours share few keys
    for start in range(0, len(seeing), step):
        tokens = seeing[start : start + step]
        union = np.unique(blocks[tokens])
        union = union[union >= 0]
        named = (blocks[tokens, :, None] == union).sum(axis=1)
        if case.conventions.duplicates == "once":
            named = np.minimum(named, 1)
        elif case.conventions.duplicates == "undefined" and (named > 1).any():
            row, column = first_index(named > 1)
            raise InputError(
                f"block_indices names block {union[column]} twice at token "
                f"{span.queries.start + tokens[row]}, KV head {list_head}; expected distinct "
                'blocks, or a declared convention: Conventions(duplicates="once") or "twice"'
            )
        keys = (union[:, None] * size + np.arange(size)).ravel() - span.origin
        copies = np.repeat(named, size, axis=1) * ((keys >= 0) & (keys <= last_key[tokens, None]))
        seen = copies.any(axis=0)
        yield Tile(tokens, keys[seen], copies[:, seen].astype(np.float64), heads)


def _visible_blocks(case: Case, span: Span, head: int) -> tuple[Integers, Integers]:
    """Block ids [Tq, width], -1 where a slot shows no key, and each query's last key [Tq]."""
    selection, conventions = case.selection, case.conventions
    position = np.arange(span.q_len)
    if conventions.alignment == "bottom-right":
        position += span.k_len - span.q_len
    if case.causal:
        last_key = position
    elif conventions.non_causal == "skips-future-blocks":
        last_key = (position // selection.block_size + 1) * selection.block_size - 1
    else:
        last_key = np.full(span.q_len, span.k_len)
    last_key = np.minimum(last_key, span.k_len - 1)

    blocks = selection.indices[span.queries, head]
    first = span.origin // selection.block_size
    last = (span.origin + last_key) // selection.block_size
    shown = (blocks >= first) & (blocks <= last[:, None]) & (last_key >= 0)[:, None]
    if isinstance(selection.counts, np.ndarray):
        shown &= np.arange(selection.width) < selection.counts[span.queries, head, None]
    elif selection.counts is not None:
        shown &= np.arange(selection.width) < selection.counts
    return np.where(shown, blocks, -1), last_key
