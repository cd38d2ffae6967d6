"""Sparse decoding from a cache, in Triton. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import DecodeArguments, takes
from sparsecheck.impls.triton.decode_kernels import merge_kernel, split_kernel
from sparsecheck.impls.triton.operands import operands
from sparsecheck.impls.triton.sizes import DECODE, options, tile_sizes


@takes(DecodeArguments)
def triton_decode(x: DecodeArguments) -> tuple[Tensor, Tensor]:
    q, k, v = operands(x.q, x.k_cache, x.v_cache)
    (batch, heads, head_dim), (_, page_size, kv_heads, value_dim) = q.shape, v.shape
    group, splits, table = heads // kv_heads, x.num_splits, dense(x.pages)
    sizes = tile_sizes(head_dim, value_dim, x.block_size) | DECODE | options(x.tuning)
    selection, rows = dense(x.selection.int()), sizes["ROWS"]
    part_out = q.new_empty(batch, heads, splits, value_dim, dtype=torch.float32)
    part_lse = q.new_empty(batch, heads, splits, dtype=torch.float32)
    out, lse = q.new_empty(batch, heads, value_dim), part_lse.new_empty(batch, heads)
    with torch.cuda.device_of(q):
        split_kernel[(batch * kv_heads * splits, triton.cdiv(group, rows))](
            *(q, k, v, x.cache_seqlens, selection, torch.empty_like(selection), table),
            *(part_out, part_lse, x.scale, kv_heads, group, selection.shape[2], splits),
            *(page_size, table.shape[1], int(x.left_padded), int(x.is_mask)),
            **sizes,
        )
        merge_kernel[(triton.cdiv(batch * heads, rows),)](
            *(part_out, part_lse, out, lse, batch * heads, splits),
            **{name: sizes[name] for name in ("DV", "DV_TILE", "ROWS")},
        )
    return out.to(x.q.dtype), lse
