"""Attention under a block mask. `presets.signatures` has the arguments."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import MaskedArguments, takes
from sparsecheck.impls.torch.attention import attend, require_room


@takes(MaskedArguments)
def torch_mask1d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    return _under_mask(x, query_block=1)


@takes(MaskedArguments)
def torch_mask2d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    return _under_mask(x, query_block=x.block_size)


def _under_mask(x: MaskedArguments, query_block: int) -> tuple[Tensor, Tensor]:
    q_lens, k_lens = x.cu_seqlens_q.diff().tolist(), x.cu_seqlens_k.diff().tolist()
    require_room(x.q, q_lens, k_lens)
    repeats = x.block_mask.shape[1] // x.k.shape[1]
    k, v = (t.float().repeat_interleave(repeats, dim=1).split(k_lens) for t in (x.k, x.v))
    results = []
    for q, keys, values, blocks in zip(x.q.float().split(q_lens), k, v, x.block_mask, strict=True):
        rows = blocks.repeat_interleave(query_block, dim=1)[:, : len(q)]
        mask = rows.repeat_interleave(x.block_size, dim=2)[..., : len(keys)]
        if x.causal:
            mask = mask.tril(len(keys) - len(q))
        results.append(attend(q, keys, values, mask.transpose(0, 1), x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(x.q.dtype), lse
