"""Merge attention over parts of the keys, in Triton. `presets.general` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.general import MergeArguments
from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.triton.decode_kernels import merge_kernel
from sparsecheck.impls.triton.operands import runnable
from sparsecheck.impls.triton.sizes import padded

ROWS = 32  # in one tile


@takes(MergeArguments)
def triton_merge(x: MergeArguments) -> tuple[Tensor, Tensor]:
    (part_out,) = runnable(x.partial_out)
    with torch.cuda.device_of(part_out):
        out, lse = merge_parts(part_out, dense(x.partial_lse), part_out.dtype)
    return out.to(x.partial_out.dtype), lse


def merge_parts(part_out: Tensor, part_lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Contiguous [tokens, Hq, parts, Dv] and [tokens, Hq, parts]. Returns out and LSE."""
    tokens, heads, parts, value_dim = part_out.shape
    out = part_out.new_empty(tokens, heads, value_dim, dtype=dtype)
    lse = part_lse.new_empty(tokens, heads)
    if rows := tokens * heads:
        merge_kernel[(triton.cdiv(rows, ROWS),)](
            *(part_out, part_lse, out, lse, rows, parts, value_dim, padded(value_dim), ROWS)
        )
    return out, lse
