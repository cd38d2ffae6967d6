"""Attention under a block mask, in TileLang. `presets.signatures` has the arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import MaskedArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import Config
from sparsecheck.impls.tilelang.function import tilelang_nsa
from sparsecheck.impls.tilelang.mask_kernels import (
    delta_kernel,
    masked_forward_kernel,
    masked_key_gradient_kernel,
    masked_query_gradient_kernel,
)
from sparsecheck.impls.tilelang.operands import config_for, operands, spans_of, tuned
from sparsecheck.impls.tilelang.visit_kernels import blocks_of_tiles_kernel, tiles_of_blocks_kernel


@takes(MaskedArguments)
def tilelang_mask1d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    """Truly sparse: each row of the mask becomes an index list, which NSA's kernels walk."""
    _, kv_heads, longest, _ = x.block_mask.shape
    is_token = torch.arange(longest, device=x.q.device) < x.cu_seqlens_q.diff()[:, None]
    rows = x.block_mask.transpose(1, 2)[is_token]
    token, head, block = rows.nonzero(as_tuple=True)
    slot = rows.cumsum(dim=2)[token, head, block] - 1
    indices = block.new_full((len(rows), kv_heads, int(slot.max()) + 1 if len(slot) else 1), -1)
    indices[token, head, slot] = block
    return tilelang_nsa(
        *(x.q, x.k, x.v, indices),
        block_size=x.block_size,
        scale=x.scale,
        cu_seqlens=(x.cu_seqlens_q, x.cu_seqlens_k),
        causal=x.causal,
        tuning=x.tuning,
    )


@takes(MaskedArguments)
def tilelang_simulate(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    """mask1d with a mask for each query head, applied inside dense tiles."""
    return _in_tiles(x, query_block=1)


@takes(MaskedArguments)
def tilelang_mask2d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    return _in_tiles(x, query_block=x.block_size)


def _in_tiles(x: MaskedArguments, query_block: int) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(x.q):
        out, lse = _Attention.apply(*operands(x.q, x.k, x.v), x, query_block)  # type: ignore[no-untyped-call]
    return out.to(x.q.dtype), lse


def _list_visits(
    kernel: Any, config: Config, tables: Sequence[Tensor], shape: tuple[int, int], causal: int
) -> Tensor:
    """shape: the lists in each plane of the mask, and the most entries in one."""
    mask, (lists, entries) = tables[0], shape
    visits = mask.new_empty(*mask.shape[:2], lists, 1 + entries, dtype=torch.int32)
    compiled(kernel, config.untuned)(*tables, visits, causal)
    return visits


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, x: MaskedArguments, query_block: int
    ) -> tuple[Tensor, Tensor]:
        config = config_for(q, v, x.block_size, query_block)
        config = tuned(config, x.tuning, ends_with_blocks=len(x.block_mask) == 1)
        ctx.config = config.for_backward
        ctx.scalars = x.scale, q.shape[1] // k.shape[1], (causal := int(x.causal))
        ctx.has_work = x.block_mask.numel() > 0  # TileLang rejects empty tensors
        mask = dense(x.block_mask).view(torch.uint8)
        tables = mask, spans_of(x.cu_seqlens_q), spans_of(x.cu_seqlens_k)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        if ctx.has_work:
            ctx.grid = -(-mask.shape[2] * query_block // ctx.config.wide_tiles[2]), mask.shape[3]
            ctx.visits = _list_visits(blocks_of_tiles_kernel, ctx.config, tables, ctx.grid, causal)
            inputs = q.detach(), k.detach(), v.detach(), *tables, ctx.visits
            compiled(masked_forward_kernel, config)(*inputs, out, lse, *ctx.scalars)
        else:
            out.zero_()
            lse.fill_(-torch.inf)
        ctx.save_for_backward(out, lse, q, k, v, *tables)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *inputs = (tensor.detach() for tensor in ctx.saved_tensors)
        if not ctx.has_work:
            return *map(torch.zeros_like, inputs[:3]), None, None
        grad_out, delta = dense(grad_out.detach()), torch.empty_like(lse)
        by_rows = (tensor.flatten(0, 1) for tensor in (out, grad_out, grad_lse.detach(), delta))
        compiled(delta_kernel, ctx.config.untuned)(*map(dense, by_rows))
        grad_q, grad_k, grad_v = map(torch.empty_like, inputs[:3])
        rows, tables, causal = (grad_out, lse, delta), inputs[3:], ctx.scalars[2]
        compiled(masked_query_gradient_kernel, ctx.config)(
            *inputs, ctx.visits, *rows, grad_q, *ctx.scalars
        )
        visitors = _list_visits(tiles_of_blocks_kernel, ctx.config, tables, ctx.grid[::-1], causal)
        compiled(masked_key_gradient_kernel, ctx.config)(
            *inputs, visitors, *rows, grad_k, grad_v, *ctx.scalars
        )
        return grad_q, grad_k, grad_v, None, None
