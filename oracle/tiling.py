"""Cut attention into tiles whose cost follows the visible pairs and not T²."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.visibility import KeyRanges, key_ranges
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.span import Span

TILE_PAIRS = 2**16  # query-key pairs in a usual tile: its temporaries stay in cache
TILE_ROWS = 128  # a tile may always have as many, to pay for gathering its keys
# Costs, in query-key pairs.
_KEY_COST = 40  # of gathering a key and adding up its gradients
_TILE_COST = 10_000  # of the calls that a tile takes


class Tile(NamedTuple):
    """Whole softmax rows: some query tokens of one sequence, and every key that they see."""

    tokens: Integers  # [n], from the sequence's start; each sees at least one key
    keys: Integers  # [m], likewise, and ascending
    copies: Floats  # [n, m], how often the token attends the key; 0 if it does not
    heads: slice  # those of the GQA group for which that holds

    @property
    def members(self) -> int:
        return int(self.heads.stop - self.heads.start)

    def runs(self) -> list[tuple[slice, slice]]:
        """Each run of keys without a gap: where it lies in the sequence, and in the tile."""
        edges = [0, *(np.flatnonzero(self.keys[1:] - self.keys[:-1] > 1) + 1).tolist()]
        return [
            (slice(self.keys[start], self.keys[stop - 1] + 1), slice(start, stop))
            for start, stop in zip(edges, [*edges[1:], len(self.keys)], strict=True)
        ]


def tiles(problem: Attention, span: Span, kv_head: int) -> Iterator[Tile]:
    for ranges in key_ranges(problem, span, kv_head):
        yield from tiles_of(ranges)


def tiles_of(ranges: KeyRanges) -> Iterator[Tile]:
    tokens = np.flatnonzero(ranges.keys_seen())
    if not len(tokens):
        return
    if not ranges.is_aligned:
        step = max(TILE_ROWS, TILE_PAIRS // int(ranges.stops.max())) // ranges.members or 1
        yield from (_loose_tile(ranges, tokens[n : n + step]) for n in range(0, len(tokens), step))
        return
    # Tokens that select alike go together, so that little of a tile is hidden.
    tokens = tokens[np.lexsort(ranges.starts[tokens].T[::-1])]
    step = _cheapest_step(ranges, tokens)
    for start in range(0, len(tokens), step):
        yield _tile(ranges, tokens[start : start + step])


def tile_of(ranges: KeyRanges, tokens: Integers) -> Tile:
    return (_tile if ranges.is_aligned else _loose_tile)(ranges, tokens)


def _cheapest_step(ranges: KeyRanges, tokens: Integers) -> int:
    """The tokens in a tile. More of them share its overhead, and hide more keys from each other."""
    starts, stops = ranges.starts[tokens], ranges.stops[tokens]
    if len(tokens) * ranges.members * stops.max() <= TILE_PAIRS // 2:
        return len(tokens)
    block_size = (stops - starts).max()
    costs: dict[int, float] = {}
    step = max(1, TILE_ROWS // 8 // ranges.members)
    while not costs or step < 2 * len(tokens):
        count = -(-len(tokens) // step)
        rows = -(-len(tokens) // count) * ranges.members
        slots = np.full((count, rows // ranges.members * starts.shape[1]), -1)
        slots.ravel()[: starts.size] = starts.ravel()
        slots.sort()
        blocks = np.count_nonzero(slots[:, 1:] != slots[:, :-1]) + np.sum(slots[:, 0] >= 0)
        keys = block_size * blocks / count
        if costs and rows > TILE_ROWS and rows * keys > 1.5 * TILE_PAIRS:
            break
        costs[rows // ranges.members] = count * (keys * (rows + _KEY_COST) + _TILE_COST)
        step *= 2
    return min(costs, key=costs.__getitem__)


def _tile(ranges: KeyRanges, tokens: Integers) -> Tile:
    starts, stops = ranges.starts[tokens], ranges.stops[tokens]
    rows, slots = np.nonzero(starts >= 0 if ranges.counts_repeats else stops > starts)
    firsts, columns = np.unique(starts[rows, slots], return_inverse=True)
    named = np.zeros((len(tokens), len(firsts)))
    np.add.at(named, (rows, columns), 1.0)
    ends = firsts.copy()
    np.maximum.at(ends, columns, stops[rows, slots])
    lengths = ends - firsts
    keys = np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
    copies = np.repeat(named, lengths, axis=1)
    copies *= keys < stops[:, :1]
    return Tile(tokens, keys, copies, ranges.heads)


def _loose_tile(ranges: KeyRanges, tokens: Integers) -> Tile:
    starts, stops = ranges.starts[tokens], ranges.stops[tokens]
    if starts.shape[1] == 1 and starts.max() <= stops.min():  # as under a causal mask
        keys = np.arange(starts.min(), stops.max())
        return Tile(tokens, keys, ((starts <= keys) & (keys < stops)).astype(float), ranges.heads)
    rows, slots = np.nonzero(stops > starts)
    starts, stops = starts[rows, slots], stops[rows, slots]
    first = starts.min()
    edges = np.zeros((len(tokens), stops.max() + 1 - first))
    np.add.at(edges, (rows, starts - first), 1.0)
    np.add.at(edges, (rows, stops - first), -1.0)
    copies = edges.cumsum(axis=1)
    seen = np.flatnonzero(copies.any(axis=0))
    return Tile(tokens, first + seen, copies[:, seen], ranges.heads)
