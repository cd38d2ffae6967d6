"""The best columns in each row's range, in TileLang."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import TopkArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.operands import config_for_any_size, unchecked_operands
from sparsecheck.impls.tilelang.ranges import clipped_ranges
from sparsecheck.impls.tilelang.topk_kernels import topk_kernel


@takes(TopkArguments)
def tilelang_topk(x: TopkArguments) -> Tensor:
    (bits,) = unchecked_operands(x.scores.detach().float().view(torch.int32))
    chosen = bits.new_full((len(bits), x.top_k), -1)
    if bits.numel() and x.top_k:  # TileLang rejects empty tensors
        ranges = clipped_ranges(x.starts, x.ends, bits.shape[1])
        with torch.cuda.device_of(bits):
            compiled(topk_kernel, config_for_any_size(bits))(bits, ranges, chosen)
    return chosen
