"""DeepSeek V3.2's chain."""

from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.presets.chain import chained
from sparsecheck.impls.presets.signatures import SparseMlaArguments, takes
from sparsecheck.impls.torch.general import torch_attention
from sparsecheck.impls.torch.ranges import torch_indexer, torch_topk
from sparsecheck.spec.quantized import LEAST_QUANTIZED


def _quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    fp8, wide = torch.float8_e4m3fn, vectors.float()
    scales = wide.abs().amax(dim=1).clamp(min=LEAST_QUANTIZED) / torch.finfo(fp8).max
    return (wide / scales[:, None]).to(fp8), scales


@takes(SparseMlaArguments)
def _sparse_mla(x: SparseMlaArguments) -> Any:
    operands = x.q, x.kv, x.kv[..., : x.value_dim], x.cu_seqlens_q, x.scale, x.cu_seqlens_k
    return torch_attention(*operands, block_size=1, block_indices=x.indices, is_latent=True)


torch_dsa = chained(_quantize, torch_indexer, torch_topk, _sparse_mla)
