"""Sparse decoding from a cache, in TileLang. `presets.signatures` has the arguments."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import DecodeArguments, takes
from sparsecheck.impls.tilelang.cell_kernels import selected_cells_kernel
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import Config
from sparsecheck.impls.tilelang.decode_kernels import decoding_tiles, merge_kernel, split_kernel
from sparsecheck.impls.tilelang.operands import config_for, config_for_any_size, operands, tuned


@takes(DecodeArguments)
def tilelang_decode(x: DecodeArguments) -> tuple[Tensor, Tensor]:
    q, k, v = operands(x.q, x.k_cache, x.v_cache)
    (batch, heads, head_dim), (_, _, kv_heads, value_dim) = q.shape, v.shape
    config = config_for(q, v, x.block_size)
    parts = x.num_splits, batch * kv_heads, heads // kv_heads
    part_out = q.new_empty(*parts, value_dim, dtype=torch.float32)
    part_lse = part_out.new_empty(parts)
    out, lse = q.new_empty(batch, heads, value_dim), part_lse.new_empty(batch, heads)
    with torch.cuda.device_of(q):
        compiled(split_kernel, tuned(config, x.tuning))(
            *(q.view(*parts[1:], head_dim), k.flatten(0, 2), v.flatten(0, 2)),
            *(*_list_cells(x, config), part_out, part_lse, x.scale),
        )
        compiled(merge_kernel, config)(
            part_out.flatten(1, 2), part_lse.flatten(1), out.flatten(0, 1), lse.flatten()
        )
    return out.to(x.q.dtype), lse


def _list_cells(x: DecodeArguments, config: Config) -> tuple[Tensor, Tensor]:
    blocks, lanes = x.selection, decoding_tiles(config)[2]
    if x.is_mask:
        blocks = torch.arange(blocks.shape[2], device=blocks.device).where(blocks, -1)
    blocks, parts = dense(blocks.int()), -(-x.block_size // lanes)
    batch, kv_heads, width = blocks.shape
    steps = blocks.new_empty(batch, kv_heads)
    cells = blocks.new_empty(batch, kv_heads, width * parts, lanes)
    compiled(selected_cells_kernel, config_for_any_size(cells))(
        *(dense(x.cache_seqlens.int()), dense(x.pages), blocks, cells, steps),
        *(x.k_cache.shape[1], int(x.left_padded), x.block_size, parts),
    )
    return cells.flatten(0, 1), steps.flatten()
