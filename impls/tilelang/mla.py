"""Sparse MLA, and MLA's decoding from a cache, in TileLang."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import MlaDecodeArguments, SparseMlaArguments, takes
from sparsecheck.impls.presets.tuning import Choices
from sparsecheck.impls.tilelang.cell_kernels import STEP, cached_cells_kernel, listed_cells_kernel
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import MOVES_REGISTERS, Config
from sparsecheck.impls.tilelang.decode_kernels import merge_kernel
from sparsecheck.impls.tilelang.mla_kernels import (
    MOST_LATENT,
    ROPE,
    forward_kernel,
    sparse_backward_kernel,
)
from sparsecheck.impls.tilelang.operands import (
    config_for,
    config_for_any_size,
    tuned,
    unchecked_operands,
)
from sparsecheck.impls.tilelang.ranges import band_ranges, locate_queries


@takes(SparseMlaArguments)
def tilelang_sparse_mla(x: SparseMlaArguments) -> tuple[Tensor, Tensor]:
    q, kv, config = _by_lists(x.q, x.kv, x.value_dim)
    with torch.cuda.device_of(q):
        out, lse = _SparseAttention.apply(q, kv, x, config)  # type: ignore[no-untyped-call]
    return out.view(*x.q.shape[:2], x.value_dim).to(x.q.dtype), lse.view(x.q.shape[:2])


@takes(MlaDecodeArguments)
def tilelang_mla_decode(x: MlaDecodeArguments) -> tuple[Tensor, Tensor]:
    q, kv, config = _by_lists(x.q.detach(), x.kv_cache.detach(), x.value_dim)
    (batch, heads, _), (_, page_size, kv_heads, _) = x.q.shape, x.kv_cache.shape
    table, lengths = dense(x.pages.int()), dense(x.cache_seqlens.int())
    out, lse = _results(q, x.value_dim, has_work=(has_work := len(kv) * table.numel() > 0))
    if has_work:
        forward = _for_forward(config, x.tuning)
        with torch.cuda.device_of(q):
            cells, steps = _list_cells(
                cached_cells_kernel,
                (batch, kv_heads, table.shape[1] * page_size),
                (lengths, table),
                *(page_size, int(x.left_padded)),
            )
            if x.num_splits == 1:
                compiled(forward_kernel, forward)(
                    q, kv, cells, steps, out[None], lse[None], x.scale
                )
            else:
                part_out, part_lse = (lse.new_empty(x.num_splits, *y.shape) for y in (out, lse))
                in_parts = compiled(forward_kernel, replace(forward, in_parts=True))
                in_parts(q, kv, cells, steps, part_out, part_lse, x.scale)
                compiled(merge_kernel, config)(
                    part_out.flatten(1, 2), part_lse.flatten(1), out.flatten(0, 1), lse.flatten()
                )
    return out.view(batch, heads, x.value_dim).to(x.q.dtype), lse.view(batch, heads)


def _for_forward(config: Config, choices: Choices) -> Config:
    """At the full size a program fills a multiprocessor, with no other to hide its loads."""
    is_full = (config.head_dim, config.value_dim) == (MOST_LATENT + ROPE, MOST_LATENT)
    return tuned(config, {"specialize": is_full and MOVES_REGISTERS, **choices})


def _list_cells(
    kernel: Any, shape: tuple[int, ...], tables: tuple[Tensor, ...], *scalars: int
) -> tuple[Tensor, Tensor]:
    """shape: queries, KV heads and the longest list. Returns Cells and Steps."""
    *lists, longest = shape
    steps = tables[0].new_empty(lists)
    cells = steps.new_empty(*lists, -(-longest // STEP), STEP)
    compiled(kernel, config_for_any_size(cells))(*tables, cells, steps, *scalars)
    return cells.flatten(0, 1), steps.flatten()


def _by_lists(q: Tensor, kv: Tensor, value_dim: int) -> tuple[Tensor, Tensor, Config]:
    """q as [lists, group, D] and kv as [cells, D]: dynamic strides slow the compiler down."""
    if q.dtype is torch.float32:
        raise NotImplementedError("q.dtype is float32; expected float16 or bfloat16")
    if value_dim > MOST_LATENT or not 0 <= q.shape[-1] - value_dim <= ROPE:
        raise NotImplementedError(
            f"value_dim is {value_dim} of {q.shape[-1]} channels; "
            f"expected at most {MOST_LATENT}, and at most {ROPE} others"
        )
    q, kv = unchecked_operands(q.unflatten(1, (kv.shape[-2], -1)).flatten(0, 1), kv.flatten(0, -2))
    return q, kv, replace(config_for(q, kv), value_dim=value_dim)


def _results(q: Tensor, value_dim: int, *, has_work: bool) -> tuple[Tensor, Tensor]:
    """out and LSE for q's rows. TileLang rejects empty tensors, so without work they are final."""
    out, lse = q.new_empty(*q.shape[:2], value_dim), q.new_empty(q.shape[:2], dtype=torch.float32)
    return (out, lse) if has_work else (out.zero_(), lse.fill_(-torch.inf))


class _SparseAttention(torch.autograd.Function):
    """q: [lists, group, D]; kv: [cells, D]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, x: SparseMlaArguments, config: Config
    ) -> tuple[Tensor, Tensor]:
        ctx.config, ctx.scale = config, x.scale
        ctx.has_work = len(kv) > 0 and x.indices.numel() > 0
        indices = x.indices
        if indices.dtype is not torch.int32:  # a pad such as 2**32 must not wrap round to a live id
            indices = indices.long().clamp(-1, 2**31 - 1).int()
        lookahead = 0 if x.causal else None
        sequence, position = locate_queries(x.cu_seqlens_q, x.cu_seqlens_k, len(x.q))
        ranges = band_ranges(x.cu_seqlens_k, sequence, position, lookahead)
        out, lse = _results(q, x.value_dim, has_work=ctx.has_work)
        if ctx.has_work:
            cells, steps = _list_cells(listed_cells_kernel, indices.shape, (dense(indices), ranges))
            inputs, ctx.tables = (q.detach(), kv.detach(), cells, steps), (cells.flatten(1), steps)
            forward = compiled(forward_kernel, _for_forward(config, x.tuning))
            forward(*inputs, out[None], lse[None], x.scale)
        ctx.save_for_backward(out, lse, q, kv)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, kv = (tensor.detach() for tensor in ctx.saved_tensors)
        if not ctx.has_work:
            return torch.zeros_like(q), torch.zeros_like(kv), None, None
        delta = torch.linalg.vecdot(grad_out.float(), out.float()) - grad_lse
        grad_q, grad_kv = torch.empty_like(q), torch.zeros_like(kv, dtype=torch.float32)
        compiled(sparse_backward_kernel, ctx.config)(
            *(q, kv, *ctx.tables, dense(grad_out.detach()), lse, dense(delta)),
            *(grad_q, grad_kv, ctx.scale),
        )
        return grad_q, grad_kv.to(kv.dtype), None, None
