"""Flash attention with a window and sinks, in TileLang."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import DenseArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import LOWEST
from sparsecheck.impls.tilelang.operands import config_for, operands
from sparsecheck.impls.tilelang.range_kernels import (
    range_forward_kernel,
    range_key_gradient_kernel,
    range_query_gradient_kernel,
)
from sparsecheck.impls.tilelang.ranges import band_ranges, inverted, tiles_of


class Visibility(NamedTuple):
    q_starts: Tensor  # [sequences + 1]
    k_starts: Tensor  # [sequences + 1]
    ranges: Tensor  # [query tokens, 2], as `ranges` explains


@takes(DenseArguments)
def tilelang_dense(x: DenseArguments) -> tuple[Tensor, Tensor]:
    starts = x.cu_seqlens_q, x.cu_seqlens_k
    ranges = band_ranges(*starts, len(x.q), x.window, 0 if x.causal else x.lookahead)
    return attend_ranges(x.q, x.k, x.v, Visibility(*starts, ranges), x.scale, x.sinks)


def attend_ranges(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, scale: float, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """q, k and v are [tokens, heads, channels], as out is. LSE is [query tokens, Hq]."""
    sinks = None if sinks is None else dense(sinks.float())
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(*operands(q, k, v), sinks, seen, scale)  # type: ignore[no-untyped-call]
    return out.to(q.dtype), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        seen: Visibility,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.config, ctx.seen = config_for(q, v), seen
        ctx.scalars = scale, q.shape[1] // k.shape[1]
        ctx.has_work = len(q) > 0 and len(k) > 0  # TileLang rejects empty tensors
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        if ctx.has_work:
            ctx.tiles = tiles_of(seen.q_starts, seen.ranges)
            first_logits = lse.new_full(q.shape[1:2], LOWEST) if sinks is None else sinks.detach()
            compiled(range_forward_kernel, ctx.config)(
                *(q.detach(), k.detach(), v.detach(), seen.ranges, ctx.tiles, first_logits),
                *(out, lse, *ctx.scalars),
            )
        else:
            out.zero_()
            lse[:] = -torch.inf if sinks is None else sinks
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, sinks = ctx.saved_tensors
        q, k, v, out, lse = (tensor.detach() for tensor in tensors)
        delta = torch.linalg.vecdot(grad_out.float(), out.float()) - grad_lse
        grad_sinks = None if sinks is None else -((sinks - lse).exp() * delta).sum(dim=0)
        if not ctx.has_work:
            return *map(torch.zeros_like, (q, k, v)), grad_sinks, None, None
        grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
        inputs = q, k, v, ctx.seen.ranges, dense(grad_out.detach()), lse, dense(delta)
        key_tiles = tiles_of(ctx.seen.k_starts, inverted(ctx.seen.ranges, len(k)))
        compiled(range_query_gradient_kernel, ctx.config)(*inputs, ctx.tiles, grad_q, *ctx.scalars)
        compiled(range_key_gradient_kernel, ctx.config)(
            *inputs, key_tiles, grad_k, grad_v, *ctx.scalars
        )
        return grad_q, grad_k, grad_v, grad_sinks, None, None
