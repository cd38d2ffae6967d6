"""Small int32 tables that tell the TileLang kernels where sequences and blocks lie."""

import torch
from torch import Tensor

from sparsecheck.impls.packed import Packed


def reach_of_tokens(packed: Packed) -> Tensor:
    """[query tokens, 2]: the first key of the token's sequence, and how many keys it may see."""
    sequence = packed.sequence_of_token()
    first_key = packed.k_starts[sequence]
    reach = packed.k_starts[sequence + 1] - first_key
    if packed.causal:
        tokens = torch.arange(len(sequence), device=sequence.device)
        later_tokens = packed.q_starts[sequence + 1] - tokens - 1
        reach = (reach - later_tokens).clamp(min=0).int()
    return torch.stack([first_key, reach], dim=1)


def block_tables(packed: Packed, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The blocks of all sequences, and the tokens that see each.

    Returns blocks [blocks, 2] (first key, keys held), lists [blocks, Hkv, 2] (first reader,
    readers) and readers [at least 1].
    """
    size, (_, kv_heads, width) = packed.block_size, packed.indices.shape
    extents, start = [], 0
    for length in packed.k_lens:
        extents += [(start + key, min(size, length - key)) for key in range(0, length, size)]
        start += length
    blocks = reach.new_tensor(extents)

    slots = torch.arange(width, device=reach.device)
    ids = packed.indices.long()
    shown = (slots < packed.counts[..., None]) & (ids >= 0) & (ids * size < reach[:, 1, None, None])
    token, head, slot = shown.nonzero(as_tuple=True)
    first_block = torch.searchsorted(blocks[:, 0].contiguous(), reach[token, 0])
    list_of_pair = (first_block + ids[token, head, slot]) * kv_heads + head
    pairs = torch.stack([list_of_pair, token], dim=1).unique(dim=0)  # sorted, without repeats

    sizes = torch.bincount(pairs[:, 0], minlength=len(blocks) * kv_heads)
    lists = torch.stack([sizes.cumsum(0) - sizes, sizes], dim=1).view(-1, kv_heads, 2)
    return blocks, lists.int(), torch.nn.functional.pad(pairs[:, 1], (0, 1)).int()
