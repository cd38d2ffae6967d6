"""The autograd function round the range kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.triton.delta import row_delta
from sparsecheck.impls.triton.operands import operands
from sparsecheck.impls.triton.range_kernels import (
    range_forward_kernel,
    range_key_gradient_kernel,
    range_query_gradient_kernel,
)
from sparsecheck.impls.triton.ranges import Ranges, reader_ranges
from sparsecheck.impls.triton.sizes import range_sizes

_STAGES = 2


class RangePlan(NamedTuple):
    ranges: Ranges  # of each query
    q_starts: Tensor  # [sequences + 1], int32
    k_starts: Tensor  # likewise
    most_queries: int  # in one sequence, or more
    most_keys: int  # likewise
    scale: float


def range_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: RangePlan, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """q, k, v: [tokens, heads, channels]; sinks: [Hq]. Returns out and LSE."""
    if sinks is None:
        sinks = q.new_full(q.shape[1:2], -torch.inf)
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(*operands(q, k, v), dense(sinks.float()), plan)  # type: ignore[no-untyped-call]
    return out.to(q.dtype), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, plan: RangePlan
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        _over_rows(range_forward_kernel, plan, q, k, v, sinks, out, lse)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.plan = plan
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        delta = row_delta(out, lse, grad_out, grad_lse)
        inputs = q, k, v, dense(grad_out), lse, delta
        grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
        _over_rows(range_query_gradient_kernel, ctx.plan, *inputs, grad_q)
        _over_keys(range_key_gradient_kernel, ctx.plan, *inputs, grad_k, grad_v)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            share = (sinks - lse).exp().masked_fill(lse == -torch.inf, 0.0)
            grad_sinks = -(share * delta).sum(dim=0)
        return grad_q, grad_k, grad_v, grad_sinks, None


def _over_rows(
    kernel: Any, plan: RangePlan, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    sizes = range_sizes(q.shape[2], v.shape[2])
    tiles = triton.cdiv(plan.most_queries * group, sizes["ROWS"])
    if programs := (len(plan.q_starts) - 1) * kv_heads * tiles:
        kernel[(programs,)](
            *(q, k, v, *rest, *plan.ranges, plan.q_starts, plan.scale, kv_heads, group, tiles),
            **sizes,
            num_stages=_STAGES,
        )


def _over_keys(
    kernel: Any, plan: RangePlan, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    sizes, readers = range_sizes(q.shape[2], v.shape[2]), reader_ranges(plan.ranges, len(k))
    tiles = triton.cdiv(plan.most_keys, sizes["KEYS"])
    if programs := (len(plan.k_starts) - 1) * kv_heads * tiles:
        kernel[(programs,)](
            *(q, k, v, *rest, *readers, plan.k_starts, plan.scale, kv_heads, group, tiles),
            **sizes,
            num_stages=_STAGES,
        )
