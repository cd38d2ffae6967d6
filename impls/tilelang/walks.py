"""Merge the index lists of a tile's tokens into one *walk*: their union, in ascending order.

The forward and dq are bound by loading K and V from L2, so they load less. A tile holds the query
heads of as many whole tokens as fit, for one KV head, and a block that several of them select is
loaded once. Multiplying all rows with it costs nothing more, even at group 4.

A small kernel writes the walks first, since a loop that skips blocks cannot load ahead. Along a
walk, a partial block repeats its last key with a weight of 0, since TileLang does not pipeline
masked loads.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import Packed
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import ROWS
from sparsecheck.impls.tilelang.operands import config_for_any_size
from sparsecheck.impls.tilelang.tables import on_device, places_of_rows
from sparsecheck.impls.tilelang.walk_kernels import walk_kernel

_MOST_TOKENS = 32  # in a tile: each has a bit of an int32


class Walks(NamedTuple):
    """All int32, in the order in which the kernels take them."""

    places: Tensor  # [parts of a tile, ROWS, 2]: a row's token in its tile, and its head
    tiles: Tensor  # [tiles, 3]: the first token, how many, and the last key of their sequence
    lengths: Tensor  # [tiles, Hkv]
    # [tiles, Hkv, steps, 3]: a block's first and last key, and a bit for each token that selects it
    steps: Tensor


def plan_walks(packed: Packed, reach: Tensor, group: int) -> Walks:
    tile_tokens = min(max(ROWS // group, 1), _MOST_TOKENS)
    tiles = _tiles(packed, tile_tokens)
    tokens = (tiles[:, :1] + torch.arange(tile_tokens, device=reach.device)).clamp(
        max=len(reach) - 1
    )
    ids, slots = packed.indices[tokens].transpose(1, 2).flatten(2).contiguous().sort(dim=2)
    lengths, steps = ids.new_empty(ids.shape[:2]), ids.new_empty(*ids.shape, 3)
    compiled(walk_kernel, config_for_any_size(ids))(
        *(ids, slots.int(), packed.counts, reach, tiles, lengths, steps),
        *(packed.indices.shape[2], packed.block_size),
    )
    return Walks(places_of_rows(ROWS, group, reach), tiles, lengths, steps)


def _tiles(packed: Packed, tile_tokens: int) -> Tensor:
    bounds = list(itertools.accumulate((-(-n // tile_tokens) for n in packed.q_lens), initial=0))
    starts = on_device(bounds, packed.indices)
    tile = torch.arange(bounds[-1], dtype=torch.int32, device=starts.device)
    sequence = torch.bucketize(tile, starts[1:], right=True)
    first = packed.q_starts[sequence] + (tile - starts[sequence]) * tile_tokens
    held = (packed.q_starts[1:][sequence] - first).clamp(max=tile_tokens)
    return torch.stack([first, held, packed.k_starts[1:][sequence] - 1], dim=1)
