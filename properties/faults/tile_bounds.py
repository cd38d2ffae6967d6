"""Faults in the bounds of a loop over keys that a tile of queries shares, or the reverse."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import KEY_TILES, TILES, tokens_in
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.masks import Chunks
from sparsecheck.spec.problem import Indexer


class _Reach(NamedTuple):
    """[Tq, 1]: among the queries of each tile, where their keys start and end."""

    first_start: Any
    last_start: Any
    first_end: Any
    last_end: Any
    number: Any  # of the tile


Bound = Callable[[Any, Any, _Reach], Any]  # whether the tile of keys from `start` to `end` is lost
_BOUNDS: dict[str, Bound] = {
    "ends where a tile's first query does": lambda start, end, of: start >= of.first_end,
    "has its end rounded down": lambda start, end, of: end > of.last_end,
    "ends one key early": lambda start, end, of: start >= of.last_end - 1,
    "ends one tile early": lambda start, end, of: end >= of.last_end,
    "ends as if the tiles were square": lambda start, end, of: start > of.number * (end - start),
    "starts one tile late": lambda start, end, of: start <= of.first_start,
    "starts as if the tiles were square": lambda start, end, of: start < of.number * (end - start),
    "starts where a tile's last query does": lambda start, end, of: end <= of.last_start,
    "has its start rounded up": lambda start, end, of: start < of.first_start,
}
# By how many keys a wrong mask starts too early, and ends too late.
_WIDER = {
    "the key after a query's last": (0, 1),
    "the key before a query's first": (1, 0),
    "the keys after a query's last": (0, np.inf),
    "the keys before a query's first": (np.inf, 0),
}
# Of the first tile that a tile of queries reaches, its first query's position, and Tk - Tq.
Start = Callable[[Any, Any, int], Any]
_LOOP_STARTS: dict[str, Start] = {
    "": lambda reached, own, past: reached,
    " before the diagonal": lambda reached, own, past: np.where(reached < own, reached, np.inf),
    " on the diagonal": lambda reached, own, past: own,
    " of the queries' own keys": lambda reached, own, past: past,
}
_SWAPPED = {
    words: words.replace("query", "key") if "query" in words else words.replace("key", "query")
    for words in _BOUNDS
}


def query_tilings(rows: int) -> Iterator[Callable[[HeadModel], Integers]]:
    """Each gives every query's place in its tile. Large tiles may restart, or hold all heads."""
    yield lambda at: np.arange(at.span.q_len) % rows
    if rows in KEY_TILES:
        yield lambda at: np.arange(at.span.q_len) % at.size % rows
        yield lambda at: np.arange(at.span.q_len) % tokens_in(rows, at.problem)


def of_loop_bounds() -> Iterator[Fault]:
    for rows, keys, (words, bound) in itertools.product(TILES, (*KEY_TILES, None), _BOUNDS.items()):
        text = f"the key loop {words}, with tiles of {rows} queries and {keys or 'a block of'} keys"
        for places in query_tilings(rows):
            change = partial(_in_attention, bound, places, keys)
            yield variant("key-loop-bound", text, "visible", change)
        if keys and rows in KEY_TILES:
            change = partial(_in_new_keys, bound, rows, keys)
            words = f"over the queries' own keys, {text}"
            yield variant("key-loop-bound", words, "visible", change, ("keys in a cache",))
        if keys:
            change = partial(_in_scoring, bound, rows, keys)
            yield variant("key-loop-bound", text, "raw_logits", change, ("scoring",))
    for keys, rows, (words, bound) in itertools.product(
        KEY_TILES, (1, *KEY_TILES), _BOUNDS.items()
    ):
        tiles = f"tiles of {keys} keys" + f" and tiles of {rows} queries" * (rows > 1)
        text = f"the query loop {_SWAPPED[words]}, with {tiles}"
        yield variant("query-loop-bound", text, "p", partial(_over_queries, bound, keys, rows))


def of_masks_inside_the_loop() -> Iterator[Fault]:
    """The loop's bounds still hide some of the keys that a wrong mask shows."""
    for rows, keys, text in itertools.product(KEY_TILES, (*KEY_TILES, None), _WIDER):
        tiles = f"tiles of {rows} queries and {keys or 'a block of'} keys"
        words = f"it also attends {text}, as far as the key loop goes with {tiles}"
        for places in query_tilings(rows):
            yield variant("keys-added", words, "copies", partial(_widened, text, places, keys))


def of_masked_first_tiles() -> Iterator[Fault]:
    """A loop starts where a tile's first query does, so a later one may see none of that tile."""
    for rows, keys, (loop, start) in itertools.product(KEY_TILES, KEY_TILES, _LOOP_STARTS.items()):
        tiles = f"tiles of {rows} queries and {keys} keys"
        words = f"a wholly masked first tile{loop} gives NaN, by -inf - -inf, with {tiles}"
        for places in query_tilings(rows):
            change = partial(_unstarted, places, keys, start)
            yield variant("masked-tile-is-nan", words, "out", change)


def _unstarted(places: Any, tile: int, start: Start, out: Any, at: HeadModel) -> Any:
    leader = np.arange(at.span.q_len) - places(at)
    first = start(_ranges(at)[0][leader] // tile * tile, at.position[leader], at.span.shift)
    is_nan = first + tile <= (at.copies > 0).argmax(axis=1)
    return np.where(is_nan[:, None], np.nan, out)


def _widened(text: str, places: Any, tile: int | None, copies: Any, at: HeadModel) -> Any:
    (starts, ends), (before, after) = _ranges(at), _WIDER[text]
    is_added = (at.keys >= starts[:, None] - before) & (at.keys < ends[:, None] + after)
    is_added &= (at.keys < starts[:, None]) | (at.keys >= ends[:, None])
    is_skipped = _lost(_is_skipped, places(at), (starts, ends), tile or at.size, len(at.keys))
    return copies + at.selected * (is_added & at.exists & ~is_skipped)


def _is_skipped(start: Any, end: Any, of: _Reach) -> Any:
    return (start >= of.last_end) | (end <= of.first_start)


def _lost(bound: Bound, places: Integers, ranges: tuple[Any, Any], tile: int, keys: int) -> Any:
    """places: [Tq], and so the starts and the ends of the ranges. Returns [Tq, keys]."""
    firsts, own = np.flatnonzero(places == 0), np.cumsum(places == 0)[:, None] - 1
    extremes = (each.reduceat(x, firsts)[own] for x in ranges for each in (np.minimum, np.maximum))
    start = np.arange(keys) // tile * tile
    return bound(start, start + tile, _Reach._make((*extremes, own)))


def _ranges(at: HeadModel) -> tuple[Any, Any]:
    """[Tq] each: where a query's keys start and end, whatever is selected."""
    band, chunks = at.problem.band, at.problem.mask(Chunks)
    starts = np.maximum(at.position + 1 - (band.behind or np.inf), 0)
    ends = np.minimum(at.last_key, at.position + (band.ahead or np.inf)) + 1
    if chunks:
        first = at.position // chunks.size * chunks.size
        starts, ends = np.maximum(starts, first), np.minimum(ends, first + chunks.size)
    return starts, ends.clip(max=at.span.k_len)


def _in_attention(bound: Bound, places: Any, tile: int | None, visible: Any, at: HeadModel) -> Any:
    return visible & ~_lost(bound, places(at), _ranges(at), tile or at.size, len(at.keys))


def _in_new_keys(bound: Bound, rows: int, tile: int, visible: Any, at: HeadModel) -> Any:
    """That loop counts its tiles from the first of them."""
    past, places = max(0, at.span.shift), np.arange(at.span.q_len) % rows
    starts, ends = ((x - past).clip(0) for x in _ranges(at))
    lost = _lost(bound, places, (starts, ends), tile, len(at.keys) - past)
    return visible & ~np.pad(lost, [(0, 0), (len(at.keys) - lost.shape[1], 0)])


def _over_queries(bound: Bound, tile: int, rows: int, p: Any, at: HeadModel) -> Any:
    (starts, ends), keys = _ranges(at), np.minimum(at.keys, at.span.k_len - 1)
    readers = np.searchsorted(ends, keys, "right"), np.searchsorted(starts, keys, "right")
    return p * ~_lost(bound, at.keys % tile, readers, rows, at.span.q_len).T


def _in_scoring(bound: Bound, rows: int, tile: int, logits: Any, problem: Indexer) -> Any:
    places, ranges = np.arange(len(logits)) % rows, (problem.starts, problem.ends)
    return np.where(_lost(bound, places, ranges, tile, problem.keys), 0, logits)
