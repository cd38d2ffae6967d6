"""Cut attention into tiles whose cost follows the visible pairs and not T².

Tiles are planned on the host. A GPU works out many at a time, along a leading axis.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.devices import HOST, Device
from sparsecheck.oracle.visibility import KeyRanges, key_ranges
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.portable import add_at, beside, cast, namespace, zeros_beside
from sparsecheck.spec.span import Span

TILE_PAIRS = 2**17  # query-key pairs in a usual tile on the host: its temporaries stay in cache
TILE_ROWS = 128  # it may always have as many, to pay for gathering its keys
# Costs, in query-key pairs.
_KEY_COST = 40  # of gathering a key and adding up its gradients
_TILE_COST = 30_000  # of the calls that a tile takes, unless it shares them
_SLOTS_TRIED = 2**15  # for each size of tile
# Bytes of a tile's temporaries: for a pair, and for a channel of a key and of a row.
_PAIR_BYTES, _KEY_BYTES, _ROW_BYTES = 280, 48, 160


class Tile(NamedTuple):
    """Whole softmax rows: some query tokens of one sequence, and every key that they see."""

    tokens: Integers  # [..., n], on the host, from the sequence's start; each sees a key
    keys: Integers  # [..., m], likewise, and ascending. The last may repeat, hidden, as padding
    copies: Floats  # [..., n, m], how often the token attends the key; 0 if it does not
    heads: slice  # those of the GQA group for which that holds

    @property
    def members(self) -> int:
        return int(self.heads.stop - self.heads.start)


class Room(NamedTuple):
    """Where tiles are worked out, and how many channels a key and a row bring there."""

    device: Device = HOST
    key_channels: int = 0
    row_channels: int = 0

    def tiles_that_fit(self, rows: int, keys: int) -> int:
        if self.device.name is None:
            return int(rows <= TILE_ROWS or rows * keys <= 1.5 * TILE_PAIRS)
        for_keys, for_rows = _KEY_BYTES * self.key_channels, _ROW_BYTES * self.row_channels
        return self.device.memory // (keys * (rows * _PAIR_BYTES + for_keys) + rows * for_rows)


class Batch(NamedTuple):
    """Tiles of one size. A *place* counts a tile's own keys, which leave out all others."""

    tokens: Integers  # [tiles, n]
    starts: Integers  # [tiles, n × width], the first place of each slot, in ascending order
    stops: Integers  # the same shape
    owners: Integers  # the same shape: whose slot it is, of the n
    gaps: Integers  # the same shape: the keys that are left out just before the slot

    def of(self, tiles: Integers) -> "Batch":
        return Batch(*(field[tiles] for field in self))

    def built(self, heads: slice, device: Device = HOST) -> Tile:
        (count, tokens), lengths = self.tokens.shape, self.stops.max(axis=1)
        size, numbers = int(lengths.max()) + 1, np.arange(count)[:, None]
        rows = size * (tokens * numbers + self.owners)
        flat = size * numbers + self.starts, rows + self.starts, rows + self.stops, self.gaps
        in_tile, opening, closing, gaps = device.put(np.concatenate(flat).reshape(4, -1))

        steps = zeros_beside(gaps, count * size, dtype="int64")
        add_at(steps, in_tile, gaps)
        is_own = beside(gaps, np.arange(size - 1)) < beside(gaps, lengths[:, None])
        keys = (steps.reshape(count, size)[:, :-1] + is_own).cumsum(-1) - 1

        edges = zeros_beside(gaps, count * tokens * size, dtype="int64")
        add_at(edges, opening, ones := namespace(gaps).ones_like(gaps))
        add_at(edges, closing, -ones)
        copies = edges.reshape(count, tokens, size)[..., :-1].cumsum(-1)
        return Tile(self.tokens, keys, cast(copies, "float64"), heads)


def tiles(problem: Attention, span: Span, kv_head: int) -> Iterator[Tile]:
    """In numpy, without a leading axis."""
    for ranges in key_ranges(problem, span, kv_head):
        yield from (_lone(batch, ranges) for batch in batches_of(ranges, Room()))


def tile_of(ranges: KeyRanges, tokens: Integers) -> Tile:
    return _lone(_planned(ranges, tokens[None]), ranges)


def batches_of(ranges: KeyRanges, room: Room) -> Iterator[Batch]:
    tokens = np.flatnonzero(ranges.keys_seen())
    if not len(tokens):
        return
    if ranges.is_aligned:  # tokens that select alike go together, so that little is hidden
        tokens = tokens[np.lexsort(ranges.starts[tokens].T[::-1])]
    step = _cheapest_step(ranges, tokens, room)
    whole = len(tokens) // step * step
    for part in (tokens[:whole].reshape(-1, step), tokens[None, whole:]):
        if part.size:
            yield from _fitting(ranges, part, room)


def _fitting(ranges: KeyRanges, tokens: Integers, room: Room) -> Iterator[Batch]:
    """tokens: [tiles, n]. Tiles with about as many keys go together, so that little is padding."""
    planned, count = _planned(ranges, tokens), tokens.shape[1]
    lengths = planned.stops.max(axis=1)
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        fit = room.tiles_that_fit(count * ranges.members, int(lengths[left[0]]))
        taken, left = left[: fit or 1], left[fit or 1 :]
        if fit or count == 1:
            yield planned.of(taken)
            continue
        for half in np.array_split(tokens[taken], 2, axis=1):
            yield from _fitting(ranges, half, room)


def _cheapest_step(ranges: KeyRanges, tokens: Integers, room: Room) -> int:
    """The tokens in a tile. More of them share its overhead, and hide more keys from each other."""
    if len(tokens) * ranges.members * ranges.stops.max() <= TILE_PAIRS // 2:
        return len(tokens)
    costs: dict[int, float] = {}
    of_a_tile = _TILE_COST if room.device.name is None else 0
    step = max(1, TILE_ROWS // 8 // ranges.members)
    while not costs or step < 2 * len(tokens):
        count = -(-len(tokens) // step)
        size = -(-len(tokens) // count)
        every = tokens[: len(tokens) // size * size].reshape(-1, size)
        tried = every[:: 1 + every.size * ranges.starts.shape[1] // _SLOTS_TRIED]
        keys, rows = _planned(ranges, tried).stops.max(axis=1).mean(), size * ranges.members
        if costs and not room.tiles_that_fit(rows, int(keys)):
            break
        costs[size] = count * (keys * (rows + _KEY_COST) + of_a_tile)
        step *= 2
    return min(costs, key=costs.__getitem__)


def _planned(ranges: KeyRanges, tokens: Integers) -> Batch:
    """tokens: [tiles, n]"""
    starts, stops = ranges.starts[tokens], ranges.stops[tokens]
    if ranges.is_aligned and ranges.counts_repeats:  # a repeat ends where the slot before it does
        is_repeat = (starts >= 0) & (stops == starts)
        stops = np.minimum.accumulate(np.where(is_repeat, stops.max(), stops), axis=2)
    starts, stops = (np.where(stops > starts, x, 0).reshape(len(x), -1) for x in (starts, stops))
    order = starts.argsort(axis=1, kind="stable")
    starts, stops = (np.take_along_axis(edges, order, axis=1) for edges in (starts, stops))
    gaps = starts.copy()
    gaps[:, 1:] -= np.maximum.accumulate(stops[:, :-1], axis=1)
    left_out = gaps.clip(0, out=gaps).cumsum(axis=1)
    return Batch(tokens, starts - left_out, stops - left_out, order // ranges.starts.shape[1], gaps)


def _lone(batch: Batch, ranges: KeyRanges) -> Tile:
    tokens, keys, copies, heads = batch.built(ranges.heads)
    return Tile(tokens[0], keys[0], copies[0], heads)
