"""Sparse MLA and MLA decoding, in Triton. `presets.signatures` has the arguments."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import MlaDecodeArguments, SparseMlaArguments, takes
from sparsecheck.impls.triton.decode_kernels import merge_kernel
from sparsecheck.impls.triton.delta import row_delta
from sparsecheck.impls.triton.mla_kernels import (
    cache_split_kernel,
    sparse_backward_kernel,
    sparse_forward_kernel,
)
from sparsecheck.impls.triton.operands import integers, runnable
from sparsecheck.impls.triton.ranges import Ranges, key_ranges, locate_queries
from sparsecheck.impls.triton.sizes import options, padded

HEADS = 16  # of one group in a tile: the fewest rows that tl.dot takes
MAX_VALUE_CHANNELS, MAX_ROPE_CHANNELS = 512, 64


@takes(SparseMlaArguments)
def triton_sparse_mla(x: SparseMlaArguments) -> tuple[Tensor, Tensor]:
    sequences = locate_queries(x.cu_seqlens_q, x.cu_seqlens_k, len(x.q))
    ranges = key_ranges(sequences, window=None, lookahead=0 if x.causal else None)
    lists = _Lists(
        integers(x.indices), ranges, float(x.scale), _sizes(x.q, x.value_dim), options(x.tuning)
    )
    with torch.cuda.device_of(x.q):
        out, lse = _SparseAttention.apply(*runnable(x.q, x.kv), lists)  # type: ignore[no-untyped-call]
    return out.to(x.q.dtype), lse


@takes(MlaDecodeArguments)
def triton_mla_decode(x: MlaDecodeArguments) -> tuple[Tensor, Tensor]:
    sizes, (q, kv) = _sizes(x.q, x.value_dim), runnable(x.q, x.kv_cache)
    (batch, heads, _), (_, page_size, kv_heads, _) = q.shape, kv.shape
    group, splits, sizes = heads // kv_heads, x.num_splits, _for_forward(sizes)
    # In the kernel, each thread would divide by the page size for every key that it copies.
    offsets = torch.arange(page_size, dtype=torch.int32, device=q.device)
    tokens = torch.add(offsets, integers(x.pages)[..., None], alpha=page_size).flatten(1)
    part_out = q.new_empty(batch, heads, splits, x.value_dim, dtype=torch.float32)
    part_lse = q.new_empty(batch, heads, splits, dtype=torch.float32)
    out, lse = q.new_empty(batch, heads, x.value_dim), part_lse.new_empty(batch, heads)
    with torch.cuda.device_of(q):
        cache_split_kernel[(batch * kv_heads * splits, triton.cdiv(group, sizes["ROWS"]))](
            *(q, kv, part_out, part_lse, integers(x.cache_seqlens), dense(tokens)),
            *(float(x.scale), kv_heads, group, splits, tokens.shape[1], int(x.left_padded)),
            **sizes | options(x.tuning),
        )
        merge_kernel[(triton.cdiv(batch * heads, HEADS),)](
            *(part_out, part_lse, out, lse, batch * heads, splits),
            **{name: sizes[name] for name in ("DV", "DV_TILE")},
            ROWS=HEADS,
        )
    return out.to(x.q.dtype), lse


def _sizes(q: Tensor, value_dim: int) -> dict[str, int]:
    """The kernels' compile-time constants and launch options."""
    rope = q.shape[-1] - value_dim
    if q.dtype is torch.float32:
        raise NotImplementedError("q.dtype is float32; expected float16 or bfloat16")
    if not (0 < value_dim <= MAX_VALUE_CHANNELS and 0 <= rope <= MAX_ROPE_CHANNELS):
        raise NotImplementedError(
            f"value_dim is {value_dim} of {q.shape[-1]} channels; expected at most "
            f"{MAX_VALUE_CHANNELS}, and 0 to {MAX_ROPE_CHANNELS} after them"
        )
    return {
        "DV": value_dim,
        "ROPE": rope,
        "DV_TILE": padded(value_dim),
        "ROPE_TILE": padded(rope),
        "KEYS": 32,  # a tile of their gradients must fit in registers
        "ROWS": HEADS,
        "num_warps": 8 if value_dim > 128 else 4,
        "num_stages": 2,
        "maxnreg": 255,  # left to choose, ptxas may take 32 and spill 13 KB for each thread
    }


def _for_forward(sizes: dict[str, int]) -> dict[str, int]:
    """64 heads make a warp group's product. With two stages of keys, they fill shared memory."""
    if sizes["DV"] % 8 or sizes["ROPE"] % 8:  # such keys load singly, and large tiles would spill
        return sizes
    return sizes | {"ROWS": 64, "KEYS": 64, "num_stages": 3}  # one stage is for the indices


class _Lists(NamedTuple):
    indices: Tensor  # [query tokens, Hkv, width]
    ranges: Ranges
    scale: float
    sizes: dict[str, int]
    chosen: dict[str, int]

    def follow(self, kernel: Any, sizes: dict[str, int], q: Tensor, *tensors: Tensor) -> None:
        tokens, kv_heads, width = self.indices.shape
        group = q.shape[1] // kv_heads
        if tokens:
            kernel[(tokens * kv_heads, triton.cdiv(group, sizes["ROWS"]))](
                *(q, *tensors, self.indices, *self.ranges, self.scale, kv_heads, group, width),
                **sizes | self.chosen,
            )


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, lists: _Lists) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], lists.sizes["DV"])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        lists.follow(sparse_forward_kernel, _for_forward(lists.sizes), q, kv, out, lse)
        ctx.save_for_backward(q, kv, out, lse)
        ctx.lists = lists
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, out, lse = ctx.saved_tensors
        inputs = q, kv, dense(grad_out), lse, row_delta(out, lse, grad_out, grad_lse)
        grad_q, grad_kv = torch.empty_like(q), torch.zeros_like(kv, dtype=torch.float32)
        ctx.lists.follow(sparse_backward_kernel, ctx.lists.sizes, *inputs, grad_q, grad_kv)
        return grad_q, grad_kv.to(kv.dtype), None
