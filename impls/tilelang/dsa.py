"""DeepSeek V3.2's chain, in TileLang."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.chain import chained
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.indexer import tilelang_indexer
from sparsecheck.impls.tilelang.mla import tilelang_sparse_mla
from sparsecheck.impls.tilelang.operands import config_for_any_size, unchecked_operands
from sparsecheck.impls.tilelang.quantize_kernels import quantize_kernel
from sparsecheck.impls.tilelang.topk import tilelang_topk


def _quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    (wide,) = unchecked_operands(vectors.float())
    rounded, scales = torch.empty_like(wide), wide.new_empty(len(wide))
    if len(wide):  # TileLang rejects empty tensors
        with torch.cuda.device_of(wide):
            compiled(quantize_kernel, config_for_any_size(wide))(wide, rounded, scales)
    return rounded.to(torch.float8_e4m3fn), scales


tilelang_dsa = chained(_quantize, tilelang_indexer, tilelang_topk, tilelang_sparse_mla)
