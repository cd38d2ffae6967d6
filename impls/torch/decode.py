"""Decoding from a cache, with each sequence's keys gathered first."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import DecodeArguments, takes
from sparsecheck.impls.torch.attention import attend


@takes(DecodeArguments)
def torch_decode(x: DecodeArguments) -> tuple[Tensor, Tensor]:
    results = []
    for sequence, length in enumerate(x.cache_seqlens.tolist()):
        (k, places), (v, _) = (
            cached_keys(cache, x.block_table, sequence, length, x.left_padded)
            for cache in (x.k_cache, x.v_cache)
        )
        blocks, selection = places // x.block_size, x.selection[sequence]
        mask = selection[:, blocks] if x.is_mask else (selection[..., None] == blocks).any(dim=1)
        results.append(attend(x.q[sequence, None].float(), k, v, mask[None], x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(x.q.dtype), lse


def cached_keys(
    cache: Tensor, block_table: Tensor | None, sequence: int, length: int, left_padded: bool
) -> tuple[Tensor, Tensor]:
    """One sequence's [length, Hkv, channels] in float32, and their places [length]."""
    own = cache[sequence] if block_table is None else cache[block_table[sequence].long()]
    own = own.flatten(0, -3)
    places = torch.arange(length, device=cache.device) + (len(own) - length) * left_padded
    return own[places].float(), places
