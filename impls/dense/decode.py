"""Decoding from a cache, with each sequence's keys gathered first. `calls` has the signature."""

import torch
from torch import Tensor

from sparsecheck.impls.calls import DecodeArguments, takes_a_cache
from sparsecheck.impls.dense.attention import attend


@takes_a_cache
def torch_decode(x: DecodeArguments) -> tuple[Tensor, Tensor]:
    results = []
    for sequence, length in enumerate(x.cache_seqlens.tolist()):
        if x.block_table is None:
            k, v = x.k_cache[sequence], x.v_cache[sequence]
        else:
            pages = x.block_table[sequence].long()
            k, v = x.k_cache[pages].flatten(0, 1), x.v_cache[pages].flatten(0, 1)
        places = torch.arange(length, device=k.device) + (len(k) - length) * x.left_padded
        blocks, selection = places // x.block_size, x.selection[sequence]
        mask = selection[:, blocks] if x.is_mask else (selection[..., None] == blocks).any(dim=1)
        q = x.q[sequence, None].float()
        results.append(attend(q, k[places].float(), v[places].float(), mask[None], x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(x.q.dtype), lse
