"""The autograd function round the general kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.triton.delta import row_delta
from sparsecheck.impls.triton.merge import merge_parts
from sparsecheck.impls.triton.plan import Plan
from sparsecheck.impls.triton.range_kernels import (
    range_forward_kernel,
    range_key_gradient_kernel,
    range_query_gradient_kernel,
)
from sparsecheck.impls.triton.ranges import Ranges, reader_ranges
from sparsecheck.impls.triton.sizes import range_sizes

_OPTIONS = {
    "num_stages": 1,  # loads behind a branch are not pipelined
    "maxnreg": 255,  # left to choose, ptxas may take few and spill
    "enable_fp_fusion": False,  # or each kernel might round the same logit in its own way
}


class Grid(NamedTuple):
    most_queries: int  # in one sequence
    most_keys: int  # likewise
    splits: int


def range_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, plan: Plan, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Tensors are as `range_forward_kernel` takes them. Returns out and LSE."""
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(q, k, v, sinks, plan.bias, plan, grid)  # type: ignore[no-untyped-call]
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        bias: Tensor,  # the plan's, where autograd can see it
        plan: Plan,
        grid: Grid,
    ) -> tuple[Tensor, Tensor]:
        part_lse = q.new_empty(*q.shape[:2], grid.splits, dtype=torch.float32)
        part_out = part_lse.new_empty(*part_lse.shape, v.shape[-1])
        _over_rows(range_forward_kernel, plan, grid, q, k, v, sinks, part_out, part_lse)
        out, lse = merge_parts(part_out, part_lse, q.dtype)
        ctx.save_for_backward(q, k, v, sinks, bias, out, lse)
        ctx.plan, ctx.grid = plan, grid._replace(splits=1)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, bias, out, lse = ctx.saved_tensors
        delta = row_delta(out, lse, grad_out, grad_lse)
        inputs = ctx.plan, ctx.grid, q, k, v, dense(grad_out), lse, delta
        grad_q, grad_k, grad_v = (each.new_empty(each.shape) for each in (q, k, v))
        grad_bias = torch.zeros_like(bias)
        _over_rows(range_query_gradient_kernel, *inputs, grad_q, grad_bias)
        _over_keys(range_key_gradient_kernel, *inputs, grad_k, grad_v)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            share = (sinks - lse).exp().masked_fill(lse == -torch.inf, 0.0)
            grad_sinks = -(share * delta).sum(dim=0)
        return grad_q, grad_k, grad_v, grad_sinks, grad_bias, None, None


def _over_rows(
    kernel: Any, plan: Plan, grid: Grid, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    kv_heads, sizes = k.shape[-2], range_sizes(q.shape[-1], v.shape[-1])
    tiles = triton.cdiv(grid.most_queries * (q.shape[1] // kv_heads), sizes["ROWS"])
    if programs := len(plan.page_table) * kv_heads * tiles:
        kernel[(programs, grid.splits)](q, k, v, *rest, plan, tiles, **sizes, **_OPTIONS)


def _over_keys(
    kernel: Any, plan: Plan, grid: Grid, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    kv_heads, sizes = k.shape[-2], range_sizes(q.shape[-1], v.shape[-1])
    tiles = triton.cdiv(grid.most_keys, sizes["KEYS"])
    readers = reader_ranges(Ranges(plan.firsts, plan.ends), len(k))
    if programs := len(plan.page_table) * kv_heads * tiles:
        kernel[(programs,)](q, k, v, *rest, *readers, plan, tiles, **sizes, **_OPTIONS)
