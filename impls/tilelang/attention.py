"""Attention with every feature, in TileLang. `presets.general` has the arguments."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.mod_tables import fold_mask_mod, fold_score_mod
from sparsecheck.impls.presets.packed import MAX_CHANNELS, dense, require_tileable
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import LOWEST
from sparsecheck.impls.tilelang.merge import tilelang_merge
from sparsecheck.impls.tilelang.operands import config_for, dtype_name, unchecked_operands
from sparsecheck.impls.tilelang.plan import Plan, plan_attention
from sparsecheck.impls.tilelang.range_kernels import (
    range_forward_kernel,
    range_key_gradient_kernel,
    range_query_gradient_kernel,
)
from sparsecheck.impls.tilelang.ranges import tiles_of
from sparsecheck.impls.tilelang.score_kernels import DERIVATIVES, RECORD
from sparsecheck.impls.tilelang.storage import append_new_keys, locate_keys

_ONLY_IN_TORCH = AttentionArguments._fields[AttentionArguments._fields.index("columns") :]


@takes(AttentionArguments)
def tilelang_attention(x: AttentionArguments) -> tuple[Tensor, Tensor]:
    return attend(x)


def attend(x: AttentionArguments, position: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`position` [query tokens] overrides where each query sits among its sequence's keys."""
    _require_supported(x)
    storage = locate_keys(x)
    append_new_keys(x, storage)
    has_work = len(x.q) > 0 and len(storage.slot) > 0  # TileLang rejects empty tensors
    plan = plan_attention(x, storage, position) if has_work else None
    (q,), (k, v) = unchecked_operands(x.q), unchecked_operands(x.k, x.v)

    def launch(x: AttentionArguments, plan: Plan | None) -> tuple[Tensor, Tensor]:
        bias, sinks = (None if each is None else dense(each.float()) for each in (x.bias, x.sinks))
        with torch.cuda.device_of(q):
            out, lse = _Attention.apply(q, k, v, bias, sinks, x, plan)  # type: ignore[no-untyped-call]
        return out.to(x.q.dtype), lse

    if plan is None:
        return launch(x, plan)
    x = fold_mask_mod(x, plan.queries)
    if not x.score_mod:
        return launch(x, plan)
    rescored, derivatives = fold_score_mod(
        x, plan.queries, lambda table: launch(x, plan.with_mod_table(RECORD, table))
    )
    return launch(rescored, plan.with_mod_table(DERIVATIVES, derivatives))


def _require_supported(x: AttentionArguments) -> None:
    require_tileable(x.q, x.v)
    for name in _ONLY_IN_TORCH:
        if getattr(x, name) is not AttentionArguments._field_defaults[name]:
            raise NotImplementedError(f"{name} is given; only dense torch takes it")
    if x.k.dtype != x.v.dtype:
        raise NotImplementedError(f"v.dtype is {x.v.dtype}; expected k's, {x.k.dtype}")
    if not _is_quantized(x) and (x.k_scale is not None or x.v_scale is not None):
        raise NotImplementedError(f"k.dtype is {x.k.dtype}; expected float8_e4m3fn with scales")


def _is_quantized(x: AttentionArguments) -> bool:
    return x.k.dtype is torch.float8_e4m3fn


class _Attention(torch.autograd.Function):
    """The tensors are x's, made ready for the kernels. Without a plan, there is no pair."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        x: AttentionArguments,
        plan: Plan | None,
    ) -> tuple[Tensor, Tensor]:
        if plan is None:
            out = q.new_zeros(*q.shape[:2], v.shape[-1])
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
            lse[:] = -torch.inf if sinks is None else sinks
        else:
            out, lse = _forward(x, plan, _inputs(q, k, v, bias), sinks)
        ctx.x, ctx.plan = x, plan
        ctx.save_for_backward(q, k, v, bias, sinks, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, out, lse = ctx.saved_tensors
        delta = torch.linalg.vecdot(grad_out.float(), out.float()) - grad_lse
        inputs = _inputs(q, k, v, bias)
        if ctx.plan is None:
            *grads, grad_bias = map(torch.zeros_like, (q, k, v, inputs[3]))
        else:
            of_rows = [dense(tensor.detach()) for tensor in (grad_out, lse, delta)]
            *grads, grad_bias = _backward(ctx.x, ctx.plan, inputs, of_rows)
        grad_sinks = None
        if sinks is not None:  # the floor keeps a sink of -inf from NaN in an empty row
            grad_sinks = -((sinks - lse.clamp(min=LOWEST)).exp() * delta).sum(dim=0)
        return *grads, None if bias is None else grad_bias, grad_sinks, None, None


def _inputs(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[Tensor]:
    """What every kernel takes first: q, K and V as [cells, channels], and the bias or a dummy."""
    bias = q.new_zeros(1, 1, 1, dtype=torch.float32) if bias is None else bias
    return [tensor.detach() for tensor in (q, k.flatten(0, -2), v.flatten(0, -2), bias)]


def _scalars(x: AttentionArguments, plan: Plan) -> tuple[float, float, int, int, int]:
    """What every kernel takes: scale, softcap or 0, has_bias, mod_use and the group."""
    return (
        float(x.scale),
        float(x.softcap or 0),
        int(x.bias is not None),
        plan.mod_use,
        x.q.shape[1] // x.k.shape[-2],
    )


def _scale_table(scales: Tensor | None, beside: Tensor) -> Tensor:
    """[1, Hkv or cells, groups of channels]"""
    if scales is None:
        return beside.new_ones(1, 1, dtype=torch.float32)
    return dense(scales.detach()[:, None] if scales.ndim == 1 else scales.detach().flatten(0, -2))


def _forward(
    x: AttentionArguments, plan: Plan, inputs: list[Tensor], sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k, v, _ = inputs
    config = replace(config_for(q, v), quantized_dtype=dtype_name(k) if _is_quantized(x) else None)
    part_lse = q.new_empty(*q.shape[:2], x.num_splits, dtype=torch.float32)
    part_out = part_lse.new_empty(*part_lse.shape, config.value_dim)
    compiled(range_forward_kernel, config)(
        *(*inputs, *plan.tables, tiles_of(x.cu_seqlens_q, plan.ranges)),
        *(_scale_table(x.k_scale, q), _scale_table(x.v_scale, q)),
        part_lse.new_full(q.shape[1:2], LOWEST) if sinks is None else sinks.detach(),
        *(part_out.flatten(1, 2), part_lse.flatten(1, 2)),
        *(*_scalars(x, plan), x.scale_group or MAX_CHANNELS, x.num_splits),
    )
    if x.num_splits == 1:  # copies, since autograd forbids writes to a result that is a view
        return part_out[:, :, 0].to(q.dtype, copy=True), part_lse[:, :, 0].clone()
    out, lse = tilelang_merge(part_out, part_lse)
    return out.to(q.dtype), lse


def _backward(
    x: AttentionArguments, plan: Plan, inputs: list[Tensor], of_rows: list[Tensor]
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and the bias. `of_rows`: out's gradient, LSE and delta."""
    q, _, v, bias = inputs
    config, shared = config_for(q, v), (*inputs, *plan.tables)
    grad_q, grad_k, grad_v = (q.new_empty(tensor.shape) for tensor in (x.q, x.k, x.v))
    grad_bias, scalars = torch.zeros_like(bias), _scalars(x, plan)
    compiled(range_query_gradient_kernel, config)(
        *shared, tiles_of(x.cu_seqlens_q, plan.ranges), *of_rows, grad_q, grad_bias, *scalars
    )
    compiled(range_key_gradient_kernel, config)(
        *shared, tiles_of(plan.k_starts, plan.readers), *of_rows, grad_k, grad_v, *scalars
    )
    return grad_q, grad_k, grad_v, grad_bias
