"""Faults that come of tiles: the queries in one share too much, or its keys overrun a block."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES, TILES
from sparsecheck.properties.faults.tile_bounds import query_tilings
from sparsecheck.spec.arrays import Integers

# A stage that has a row for each query, its id and words, and the trait with which a case has it.
_OF_A_QUERY = (
    ("last_key", "causal-edge", "causal edge", "softmax"),
    ("position", "position", "position", "softmax"),
    ("first_key", "window-start", "window's start", "window"),
    ("own_chunk", "chunk", "chunk", "chunk"),
    ("blocks", "selection", "selection", "blocks"),
    ("counts", "count", "count", "blocks"),
)
# Of the rows and the first of each tile.
_SHARED: dict[str, Callable[[Any, Integers], Any]] = {
    "its first query's {}": lambda rows, firsts: rows[firsts],
    "its last query's {}": lambda rows, firsts: rows[np.append(firsts[1:], len(rows)) - 1],
    "the largest {} among them": np.maximum.reduceat,
    "the smallest {} among them": np.minimum.reduceat,
}


def of_shared_tiles() -> Iterator[Fault]:
    for rows, (words, share) in itertools.product(TILES, _SHARED.items()):
        for (stage, name, noun, trait), places in itertools.product(
            _OF_A_QUERY, query_tilings(rows)
        ):
            text = f"all in a tile of {rows} queries take {words.format(noun)}"
            change = partial(shared, share, places)
            yield variant(f"{name}-shared", text, stage, change, (trait,))
    for tile in KEY_TILES:
        words = f"a block is read up to a whole tile of {tile} keys, and so into the next"
        yield variant("block-rounds-up", words, "copies", partial(_overrun, tile))
        change = partial(_pooled_overrun, tile)
        yield variant("block-rounds-up", words, "pool1d", change, ("pooling",))


def shared(share: Any, places: Callable[[HeadModel], Integers], rows: Any, at: HeadModel) -> Any:
    is_first = places(at) == 0
    return share(rows, np.flatnonzero(is_first))[is_first.cumsum() - 1]


def _read_with(tile: int, at: HeadModel) -> tuple[Integers, Any]:
    """Each block's id, and [blocks, K] for the keys that its tiles hold."""
    place = at.origin + at.keys
    blocks = np.unique(place // at.size)
    within = place - at.size * blocks[:, None]
    return blocks, (within >= 0) & (within < -(-at.size // tile) * tile)


def _overrun(tile: int, copies: Any, at: HeadModel) -> Any:
    blocks, is_read = _read_with(tile, at)
    selected = at.named if at.blocks.duplicates == "twice" else at.named > 0
    return selected[:, blocks].astype(int) @ is_read * at.is_shown


def _pooled_overrun(tile: int, pooled: Any, at: HeadModel) -> Any:
    is_read = _read_with(tile, at)[1]
    total = (at.p * is_read.sum(axis=0)).sum(axis=2, keepdims=True)
    return np.dstack([at.p[..., keys].max(axis=2) for keys in is_read]) / total
