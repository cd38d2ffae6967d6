"""Attention under a block mask, in TileLang. `presets.signatures` has the arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import MaskedArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.function import tilelang_nsa
from sparsecheck.impls.tilelang.mask_kernels import (
    masked_forward_kernel,
    masked_key_gradient_kernel,
    masked_query_gradient_kernel,
)
from sparsecheck.impls.tilelang.operands import config_for, operands, spans_of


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


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, x: MaskedArguments, query_block: int
    ) -> tuple[Tensor, Tensor]:
        ctx.config = config_for(q, v, x.block_size, query_block)
        ctx.scalars = x.scale, q.shape[1] // k.shape[1], int(x.causal)
        ctx.has_work = x.block_mask.numel() > 0  # TileLang rejects empty tensors
        mask = dense(x.block_mask).view(torch.uint8)
        tables = mask, spans_of(x.cu_seqlens_q), spans_of(x.cu_seqlens_k)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        if ctx.has_work:
            inputs = q.detach(), k.detach(), v.detach(), *tables
            compiled(masked_forward_kernel, ctx.config)(*inputs, out, lse, *ctx.scalars)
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
        delta = torch.linalg.vecdot(grad_out.float(), out.float()) - grad_lse
        grad_q, grad_k, grad_v = map(torch.empty_like, inputs[:3])
        inputs += dense(grad_out.detach()), lse, dense(delta)
        compiled(masked_query_gradient_kernel, ctx.config)(*inputs, grad_q, *ctx.scalars)
        compiled(masked_key_gradient_kernel, ctx.config)(*inputs, grad_k, grad_v, *ctx.scalars)
        return grad_q, grad_k, grad_v, None, None
