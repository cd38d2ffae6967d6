"""Attention under a block mask, in Triton. `presets.signatures` has the arguments."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import MaskedArguments, takes
from sparsecheck.impls.triton.block_steps import TERMS
from sparsecheck.impls.triton.function import triton_nsa
from sparsecheck.impls.triton.mask_kernels import (
    masked_forward_kernel,
    masked_key_gradient_kernel,
    masked_query_gradient_kernel,
    visits_kernel,
)
from sparsecheck.impls.triton.operands import by_tiles, operands
from sparsecheck.impls.triton.sizes import (
    FORWARD,
    MASKED_KEY_GRADIENT,
    QUERY_GRADIENT,
    options,
    tile_sizes,
)

COLUMNS = 128  # of a mask, listed at a time


@takes(MaskedArguments)
def triton_mask1d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    """Truly sparse: each row of the mask becomes an index list, which NSA's kernels walk."""
    sequence = torch.repeat_interleave(x.cu_seqlens_q.diff().long())
    token = torch.arange(len(x.q), device=x.q.device) - x.cu_seqlens_q[sequence]
    first_keys = torch.arange(x.block_mask.shape[3], device=x.q.device) * x.block_size
    exists = first_keys < x.cu_seqlens_k.diff()[sequence, None, None]
    rows = x.block_mask[sequence, :, token] & exists
    counts = rows.sum(dim=2)
    width = int(counts.max()) if counts.numel() else 0
    return triton_nsa(
        *(x.q, x.k, x.v, rows.byte().argsort(dim=2, descending=True, stable=True)[..., :width]),
        block_size=x.block_size,
        scale=x.scale,
        block_counts=counts,
        cu_seqlens=(x.cu_seqlens_q, x.cu_seqlens_k),
        causal=x.causal,
        tuning=x.tuning,
    )


@takes(MaskedArguments)
def triton_simulate(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    """mask1d with a mask for each query head, applied inside dense tiles."""
    return _in_tiles(x, query_block=1)


@takes(MaskedArguments)
def triton_mask2d(x: MaskedArguments) -> tuple[Tensor, Tensor]:
    return _in_tiles(x, query_block=x.block_size)


def _in_tiles(x: MaskedArguments, query_block: int) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(x.q):
        out, lse = _Attention.apply(*operands(x.q, x.k, x.v), _Launcher(x, query_block))  # type: ignore[no-untyped-call]
    return out.to(x.q.dtype), lse


class _Launcher:
    """Adds the arguments that follow each kernel's own tensors."""

    def __init__(self, x: MaskedArguments, query_block: int) -> None:
        self._sequences, heads, mask_rows, self._blocks = x.block_mask.shape
        self._kv_heads, self._chosen = x.k.shape[1], options(x.tuning)
        self._sizes = tile_sizes(x.q.shape[2], x.v.shape[2], x.block_size)
        self._sizes["QUERY_BLOCK"] = query_block
        if query_block > 1:  # more rows than share a mask would skip less
            self._sizes["ROWS"] = self._sizes["KEYS"]
        self._tiles = triton.cdiv(mask_rows * query_block, self._sizes["ROWS"])
        tables = dense(x.block_mask).view(torch.uint8), x.cu_seqlens_q, x.cu_seqlens_k
        shape = self._kv_heads, heads // self._kv_heads, int(x.causal), mask_rows, self._blocks
        self._arguments = *tables, x.scale, *shape, self._tiles
        self._listing = *tables, *shape, self._tiles, x.block_size
        self._planes, self._device = self._sequences * heads, x.q.device
        self._visits = self._list_visits(by_blocks=False)

    def _list_visits(self, *, by_blocks: bool) -> Tensor:
        owners, others = (self._blocks, self._tiles) if by_blocks else (self._tiles, self._blocks)
        rows, query_block = self._sizes["ROWS"], self._sizes["QUERY_BLOCK"]
        visits = torch.empty(
            self._planes * owners, 1 + others, dtype=torch.int32, device=self._device
        )
        if len(visits):
            visits_kernel[(len(visits),)](
                *(visits, *self._listing, rows, query_block, COLUMNS, by_blocks),
                num_warps=1 if query_block % rows == 0 else 4,
            )
        return visits

    def over_rows(self, kernel: Any, tuning: dict[str, int], q: Tensor, *tensors: Tensor) -> None:
        """The tensors after q start with K and V."""
        if programs := len(self._visits):
            tiles = (by_tiles(x, self._sizes["KEYS"]) for x in tensors[:2])
            arguments = q, *tiles, *tensors[2:], self._visits, *self._arguments
            kernel[(programs,)](*arguments, **self._sizes | tuning | self._chosen)

    def over_keys(self, kernel: Any, *tensors: Tensor) -> None:
        """The tensors start with Q and dO."""
        parts = triton.cdiv(self._sizes["BLOCK"], self._sizes["KEYS"])
        if programs := self._sequences * self._kv_heads * self._blocks:
            tiles = (by_tiles(x, self._sizes["ROWS"]) for x in tensors[:2])
            arguments = *tiles, *tensors[2:], self._list_visits(by_blocks=True), *self._arguments
            kernel[(programs, parts)](
                *arguments, **self._sizes | MASKED_KEY_GRADIENT | self._chosen
            )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, launcher: _Launcher
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        launcher.over_rows(masked_forward_kernel, FORWARD, q, k, v, out, lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.launcher = launcher
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        rows = dense(grad_out), lse.new_empty(*lse.shape, TERMS.value)
        grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
        tensors = q, k, v, out, lse, dense(grad_lse), *rows, grad_q
        ctx.launcher.over_rows(masked_query_gradient_kernel, QUERY_GRADIENT, *tensors)
        ctx.launcher.over_keys(masked_key_gradient_kernel, q, *rows, k, v, grad_k, grad_v)
        return grad_q, grad_k, grad_v, None
