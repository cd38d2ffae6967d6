"""Merge parts of attention by their LSEs, in TileLang. `presets.general` has the arguments."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import MergeArguments
from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.merge_kernels import merge_parts_kernel
from sparsecheck.impls.tilelang.operands import config_for_any_size, unchecked_operands


@takes(MergeArguments)
def tilelang_merge(x: MergeArguments) -> tuple[Tensor, Tensor]:
    (part_out,), part_lse = unchecked_operands(x.partial_out.detach()), x.partial_lse.detach()
    tokens, heads, _, value_dim = part_out.shape
    out, lse = part_out.new_empty(tokens, heads, value_dim), part_lse.new_empty(tokens, heads)
    if part_out.numel():  # TileLang rejects empty tensors
        with torch.cuda.device_of(out):
            compiled(merge_parts_kernel, config_for_any_size(out))(
                *(dense(tensor.flatten(0, 1)) for tensor in (part_out, part_lse)),
                *(out.flatten(0, 1), lse.flatten()),
            )
    else:
        out.zero_()
        lse.fill_(-torch.inf)
    return out.to(x.partial_out.dtype), lse
