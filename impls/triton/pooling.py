"""The pooled attention maps, in Triton. It has the `pooling` preset's signature."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.adapter.maps import by_sequence
from sparsecheck.impls.presets.signatures import Maps
from sparsecheck.impls.triton.operands import operands
from sparsecheck.impls.triton.pooling_kernels import block_maxima_kernel, pool_rows_kernel
from sparsecheck.impls.triton.sizes import tile_sizes

OUTPUTS, COLUMNS = 128, 16  # of a map in one tile


def triton_pooling(
    q: Tensor, k: Tensor, cu_seqlens: Tensor, max_seqlen: int, scale: float, block_size: int
) -> Maps:
    (tokens, heads, head_dim), kv_heads, dtype = q.shape, k.shape[1], q.dtype
    group, blocks = heads // kv_heads, triton.cdiv(max_seqlen, block_size)
    q, k = operands(q, k)
    maxima = q.new_full((tokens, heads, blocks), -torch.inf, dtype=torch.float32)
    lse = maxima.new_empty(tokens, heads)
    sizes = tile_sizes(head_dim, head_dim, block_size)
    tiles = triton.cdiv(max_seqlen, sizes["ROWS"])

    def pooled(firsts: Tensor, counts: Tensor, stride: int, *, normalises: bool) -> Tensor:
        """The shape of `firsts`, and then the blocks."""
        result = q.new_empty(*firsts.shape, blocks)
        pool_rows_kernel[(triton.cdiv(firsts.numel(), OUTPUTS),)](
            *(maxima, lse, firsts.contiguous(), counts.int().expand_as(firsts).contiguous()),
            *(result, firsts.numel(), stride, blocks, int(normalises), OUTPUTS, COLUMNS),
        )
        return result.to(dtype)

    rows = torch.arange(tokens * heads, device=q.device).view(tokens, heads)
    first_tokens = cu_seqlens[:-1, None, None] + block_size * torch.arange(blocks).to(rows)
    held = (cu_seqlens[1:, None, None] - first_tokens).clamp(0, block_size)
    first_rows = first_tokens * heads + torch.arange(heads).to(rows)[:, None]
    with torch.cuda.device_of(q):
        block_maxima_kernel[((len(cu_seqlens) - 1) * heads * tiles,)](
            *(q, k, maxima, lse, cu_seqlens, scale, kv_heads, group, blocks, tiles),
            **{name: size for name, size in sizes.items() if not name.startswith("DV")},
        )
        pool2d = pooled(first_rows, held, heads, normalises=True)
        pool1d = pooled(rows, rows.new_tensor(1), 1, normalises=False)
        target = pooled(rows[:, ::group], rows.new_tensor(group), 1, normalises=True)
    lengths = cu_seqlens.diff().tolist()
    return (
        pool2d,
        by_sequence(pool1d, lengths, block_size),
        by_sequence(target, lengths, block_size),
    )
