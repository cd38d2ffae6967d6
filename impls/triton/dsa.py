"""DeepSeek V3.2's chain, in Triton. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.chain import chained
from sparsecheck.impls.triton.indexer import triton_indexer
from sparsecheck.impls.triton.mla import triton_sparse_mla
from sparsecheck.impls.triton.operands import runnable
from sparsecheck.impls.triton.quantize_kernels import quantize_kernel
from sparsecheck.impls.triton.sizes import ROWS, padded
from sparsecheck.impls.triton.topk import triton_topk
from sparsecheck.spec.quantized import LEAST_QUANTIZED


def _quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    (vectors,), (rows, channels) = runnable(vectors), vectors.shape
    rounded = torch.empty_like(vectors, dtype=torch.float32)
    scales = rounded.new_empty(rows)
    if rows:
        with torch.cuda.device_of(vectors):
            quantize_kernel[(triton.cdiv(rows, ROWS),)](
                vectors, rounded, scales, rows, LEAST_QUANTIZED, channels, padded(channels), ROWS
            )
    return rounded.to(torch.float8_e4m3fn), scales


triton_dsa = chained(_quantize, triton_indexer, triton_topk, triton_sparse_mla)
