"""Sparse decoding from a cache, in TileLang. `presets.signatures` has the arguments."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import DecodeArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.decode_kernels import merge_kernel, split_kernel
from sparsecheck.impls.tilelang.operands import config_for, operands


@takes(DecodeArguments)
def tilelang_decode(x: DecodeArguments) -> tuple[Tensor, Tensor]:
    q, k, v = operands(x.q, x.k_cache, x.v_cache)
    (batch, heads, _), (_, page_size, kv_heads, value_dim) = q.shape, v.shape
    config, blocks, lengths = config_for(q, v, x.block_size), x.selection, x.cache_seqlens
    if x.is_mask:
        blocks = torch.arange(blocks.shape[2], device=q.device).where(blocks, -1)
    parts = x.num_splits, batch, kv_heads, heads // kv_heads
    part_out = q.new_empty(*parts, value_dim, dtype=torch.float32)
    part_lse = part_out.new_empty(parts)
    out, lse = q.new_empty(batch, heads, value_dim), part_lse.new_empty(batch, heads)
    with torch.cuda.device_of(q):
        compiled(split_kernel, config)(
            *(
                q.unflatten(1, (kv_heads, -1)),
                k.flatten(0, 2),
                v.flatten(0, 2),
                dense(lengths.int()),
            ),
            *(
                dense(blocks.int()),
                dense(x.pages),
                part_out,
                part_lse,
                x.scale,
                page_size,
                int(x.left_padded),
            ),
        )
        compiled(merge_kernel, config)(
            part_out.flatten(1, 3), part_lse.flatten(1), out.flatten(0, 1), lse.flatten()
        )
    return out.to(x.q.dtype), lse
