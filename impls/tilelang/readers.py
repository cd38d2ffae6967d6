"""Invert the selection: the *readers* of a block are the query tokens that see it.

Some blocks have far more than others, as every token selects block 0. So each list is cut into
*pieces* of one size. Their gradients are summed afterwards, in order, so dk and dv need no atomics.
The pieces' float32 sums take at least twice the memory of dk and dv.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.presets.packed import Packed
from sparsecheck.impls.tilelang.tables import on_device

_PIECES = 2048  # several for each multiprocessor, and still little memory for their sums
_FEWEST_ROWS = 256  # in a piece


class Readers(NamedTuple):
    """The sizes are bounds that need no waiting for the GPU. Spare pieces have no readers."""

    tokens: Tensor  # [readers, 2], list after list: first row, and the key past its reach
    pieces: Tensor  # [pieces, 5]: KV head, first key, keys held, first reader, readers
    pieces_of_list: Tensor  # [blocks of all sequences × Hkv]
    block_of_key: Tensor  # [key tokens]
    place_of_key: Tensor  # [key tokens], in that block

    def summed(self, parts: Tensor, like: Tensor) -> Tensor:
        """[pieces, block size, channels] as [key tokens, Hkv, channels], in a fixed order."""
        lengths = self.pieces_of_list
        sums: Tensor = torch.segment_reduce(parts, "sum", lengths=lengths, unsafe=True)
        sums = sums.to(like.dtype).unflatten(0, (-1, like.shape[1]))
        return sums[self.block_of_key, :, self.place_of_key]


def find_readers(packed: Packed, reach: Tensor, group: int) -> Readers:
    size, (_, kv_heads, width) = packed.block_size, packed.indices.shape
    k_starts = list(itertools.accumulate(packed.k_lens, initial=0))
    firsts = [key for span in itertools.pairwise(k_starts) for key in range(*span, size)]
    bounds, lists = on_device([*firsts, k_starts[-1]], reach), len(firsts) * kv_heads

    def count(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=reach.device)

    ids, blocks_in_reach = packed.indices, (reach[:, 1, None, None] + size - 1) // size
    shown = (count(width) < packed.counts[..., None]) & (ids < blocks_in_reach)
    ids = ids.where(shown, -1).sort(dim=2).values
    is_read = (ids >= 0) & (ids != pad(ids[..., :-1], (1, 0), value=-1))  # a repeat counts once
    first_block = torch.bucketize(reach[:, 0].contiguous(), bounds, out_int32=True)[:, None, None]
    list_of_slot = (first_block + ids) * kv_heads + count(kv_heads)[:, None]
    list_of_slot, slots = list_of_slot.where(is_read, lists).flatten().sort(stable=True)
    starts = torch.searchsorted(list_of_slot, count(lists + 1))

    most = max(-(-_FEWEST_ROWS // group), len(slots) // _PIECES)
    pieces_of_list = (starts.diff() + most - 1) // most
    ends, piece = pieces_of_list.cumsum(0), count(min(lists, len(slots)) + len(slots) // most)
    owner = torch.bucketize(piece, ends[:-1], right=True)
    first = starts[owner] + (piece - (ends - pieces_of_list)[owner]) * most
    readers, block = (starts[1:][owner] - first).clamp(0, most), owner // kv_heads
    columns = owner % kv_heads, bounds[block], bounds.diff()[block], first * (readers > 0), readers

    lister = slots // width  # token × Hkv + KV head
    block_of_key = torch.bucketize(count(k_starts[-1]), bounds[1:], right=True)
    return Readers(
        tokens=torch.stack([lister * group, reach.sum(dim=1)[lister // kv_heads]], dim=1).int(),
        pieces=torch.stack(columns, dim=1).int(),
        pieces_of_list=pieces_of_list,
        block_of_key=block_of_key,
        place_of_key=count(k_starts[-1]) - bounds[block_of_key],
    )
