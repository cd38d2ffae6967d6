"""Invert the selection: the *readers* of a block are the query tokens that see it.

Some blocks have far more than others, as every token selects block 0. So each list is cut into
*pieces* of one size. Their gradients are summed afterwards, in order, so dk and dv need no atomics.
The pieces' float32 sums take at least twice the memory of dk and dv.

The *owner* of a list is a sequence, a KV head and a block.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.presets.packed import Packed

_PIECES = 2048  # several for each multiprocessor, and still little memory for their sums
_FEWEST_ROWS = 256  # in a piece


class Readers(NamedTuple):
    """All tensors are int32, and their sizes are known without waiting for the GPU."""

    tokens: Tensor  # [query tokens × Hkv × width], list after list; -1 for a repeat
    starts: Tensor  # [owners + 1], of the lists
    piece_starts: Tensor  # [owners + 1], each owner's first piece
    piece_owners: Tensor  # [at least the pieces]; past the last, the number of owners
    piece_size: int


def find_readers(packed: Packed, group: int) -> Readers:
    _, kv_heads, width = packed.indices.shape
    owners = len(packed.q_lens) * kv_heads * packed.most_blocks

    def count(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=packed.indices.device)

    sequence = packed.sequence_of_token()[:, None, None]
    last_key = packed.k_starts.diff()[sequence] - 1
    if packed.causal:
        token = count(len(sequence))[:, None, None]
        last_key = last_key - (packed.q_starts[sequence + 1] - 1 - token)
    live = (packed.indices >= 0) & (packed.indices <= last_key // packed.block_size)
    live &= count(width) < packed.counts[..., None]
    owner = (sequence * kv_heads + count(kv_heads)[:, None]) * packed.most_blocks + packed.indices

    owner, slot = owner.where(live, owners).flatten().sort(stable=True)
    tokens = (slot // max(1, kv_heads * width)).int()
    tokens[1:].masked_fill_((tokens[1:] == tokens[:-1]) & (owner[1:] == owner[:-1]), -1)
    starts = torch.searchsorted(owner, count(owners + 1), out_int32=True)

    size = max(-(-_FEWEST_ROWS // group), len(tokens) // _PIECES)
    ends = ((starts.diff() + size - 1) // size).cumsum(0, dtype=torch.int32)
    blocks = sum(-(-length // packed.block_size) for length in packed.k_lens)
    most = min(blocks * kv_heads, len(tokens)) + len(tokens) // size
    piece_owners = torch.searchsorted(ends, count(most), right=True, out_int32=True)
    return Readers(tokens, starts, pad(ends, (1, 0)), piece_owners, size)
