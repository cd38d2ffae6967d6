"""DeepSeek V3.2's chain, with quantisers that differ in what they do for a small vector."""

import torch

from sparsecheck.impls.presets.chain import chained
from sparsecheck.impls.torch import torch_indexer, torch_topk
from sparsecheck.impls.torch.dsa import _sparse_mla


def _with(floored, size=torch.abs, guard=lambda quotients: quotients):
    def quantize(vectors):
        scales = floored(size(vectors.float()).amax(dim=1)) / 448
        quotients = guard(vectors.float() / scales[:, None]).clamp(-448, 448)
        return quotients.to(torch.float8_e4m3fn), scales

    return chained(quantize, torch_indexer, torch_topk, _sparse_mla)


low_floor = _with(lambda largest: largest.clamp(min=1e-6))
one_for_zeros = _with(lambda largest: largest.where(largest > 0, 448))
zero_for_zeros = _with(lambda largest: largest, guard=torch.nan_to_num)

no_floor = _with(lambda largest: largest)
high_floor = _with(lambda largest: largest.clamp(min=448e-4))
low_floor_without_abs = _with(lambda largest: largest.clamp(min=1e-6), size=torch.clone)
