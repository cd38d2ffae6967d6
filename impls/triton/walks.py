"""Merge the index lists of a tile's tokens into one *walk*: their union, in ascending order.

Loading K and V from L2 is the largest cost of the forward and dq. So a tile of 64 rows holds whole
tokens, and a block that several of them select is loaded once. That pays for multiplying all rows
with it, even at group 4.

A small kernel writes the walks first, since a loop that skips blocks cannot load ahead. Tokens
within a window of 64 change places, so that those in one tile share more blocks. That saves a tenth
of the time, even with random lists.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.packed import Packed
from sparsecheck.impls.triton.sizes import ROWS, padded
from sparsecheck.impls.triton.walk_kernels import seating_kernel, walk_kernel

_WINDOW = 64  # tokens that may change places
_SKETCH_WORDS = 16  # of 32 bits; ids beyond them wrap round


class Walks(NamedTuple):
    """A tile's steps take the place that its tokens' slots have in the index lists."""

    blocks: Tensor  # [query tokens × Hkv × width]
    members: Tensor  # likewise: bit i is set if the tile's token i selects the block
    lengths: Tensor  # [query tokens, Hkv], set at each tile's first token
    seats: Tensor  # [query tokens, Hkv]: the token in each place, from its sequence's start
    tile_tokens: int
    tiles: int  # in the longest sequence
    programs: int  # tiles in all sequences and KV heads


def plan_walks(packed: Packed, group: int) -> Walks:
    _, kv_heads, width = packed.indices.shape
    tile_tokens = max(1, ROWS // group)
    tiles = triton.cdiv(max(packed.q_lens, default=0), tile_tokens)
    blocks, lengths = torch.empty_like(packed.indices), torch.empty_like(packed.counts)
    members = torch.empty_like(blocks, dtype=torch.int64)
    seats = _seats(packed, tile_tokens)
    if programs := len(packed.q_lens) * kv_heads * tiles:
        tokens, slots = padded(tile_tokens, least=4), padded(width)
        walk_kernel[(programs,)](
            *(blocks, members, lengths, seats, packed.indices, packed.counts),
            *(packed.q_starts, packed.k_starts, kv_heads, width, int(packed.causal)),
            *(tiles, tile_tokens, packed.block_size, tokens, slots),
            num_warps=1 if tokens * slots <= 1024 else 4,  # one warp reduces without barriers
        )
    return Walks(blocks, members, lengths, seats, tile_tokens, tiles, programs)


def _seats(packed: Packed, tile_tokens: int) -> Tensor:
    """Put nearby tokens with like lists in one tile, where there is a choice worth making."""
    tokens, kv_heads, width = packed.indices.shape
    is_sparse = packed.most_blocks > 2 * width
    if not (tokens and is_sparse and 1 < tile_tokens <= _WINDOW // 2):
        packed_token = torch.arange(tokens, dtype=torch.int32, device=packed.indices.device)
        token = packed_token - packed.q_starts[packed.sequence_of_token()]
        return token[:, None].repeat(1, kv_heads)
    seats = torch.empty_like(packed.counts)
    windows = triton.cdiv(max(packed.q_lens), _WINDOW // tile_tokens * tile_tokens)
    seating_kernel[(len(packed.q_lens) * kv_heads * windows,)](
        *(seats, packed.indices, packed.q_starts, kv_heads, width, windows, tile_tokens),
        *(_WINDOW, _SKETCH_WORDS),
        num_warps=1,
    )
    return seats
