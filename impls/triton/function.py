"""The autograd function round the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.packed import CuSeqlens, Packed, dense, pack, unpack
from sparsecheck.impls.triton.backward import key_gradient_kernel, query_gradient_kernel
from sparsecheck.impls.triton.forward import forward_kernel
from sparsecheck.impls.triton.operands import operands

ROWS = 64  # one warp group's matrix product on Hopper


def triton_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    *,
    block_size: int,
    scale: float | None = None,
    block_counts: Tensor | int | None = None,
    cu_seqlens: CuSeqlens = None,
    causal: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns out [B, Tq, Hq, Dv] and LSE [B, Tq, Hq]. Arguments as in `Case.from_nsa`."""
    *flat, packed = pack(
        q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal
    )
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(*operands(*flat), packed)  # type: ignore[no-untyped-call]
    return unpack(out, lse, q)


def tile_sizes(head_dim: int, value_dim: int, block_size: int) -> dict[str, int]:
    """The compile-time constants of all three kernels."""
    d_tile, dv_tile = _padded(head_dim), _padded(value_dim)
    most_keys = 64 if d_tile + dv_tile <= 256 else 32  # keeps the accumulators in registers
    return {
        "D": head_dim,
        "DV": value_dim,
        "D_TILE": d_tile,
        "DV_TILE": dv_tile,
        "BLOCK": block_size,
        "KEYS": min(most_keys, _padded(block_size)),
        "ROWS": ROWS,
    }


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        _launch_over_rows(forward_kernel, q, k, v, (out, lse), packed)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.packed = packed
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        delta = (grad_out.float() * out.float()).sum(dim=2) - grad_lse
        # An empty row has no gradient, whatever arrives for its LSE of -inf.
        row_data = dense(grad_out), lse, dense(delta.masked_fill(lse == -torch.inf, 0.0))
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        _launch_over_rows(query_gradient_kernel, q, k, v, (*row_data, grad_q), ctx.packed)
        _launch_over_keys(q, k, v, (*row_data, grad_k, grad_v), ctx.packed)
        return grad_q, grad_k, grad_v, None


def _launch_over_rows(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, others: tuple[Tensor, ...], packed: Packed
) -> None:
    kv_heads, group, width = k.shape[1], q.shape[1] // k.shape[1], packed.indices.shape[2]
    tiles = triton.cdiv(max(packed.q_lens, default=0) * group, ROWS)
    if not tiles:
        return
    kernel[(len(packed.q_lens) * kv_heads * tiles,)](
        *(q, k, v, *others, packed.indices, packed.counts, packed.q_starts, packed.k_starts),
        *(packed.scale, kv_heads, group, width, int(packed.causal), tiles),
        **tile_sizes(q.shape[2], v.shape[2], packed.block_size),
        SLOTS=_padded(width),
    )


def _launch_over_keys(
    q: Tensor, k: Tensor, v: Tensor, others: tuple[Tensor, ...], packed: Packed
) -> None:
    if not len(k):
        return
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    sizes = tile_sizes(q.shape[2], v.shape[2], packed.block_size)
    readers, reader_starts = _readers_of_blocks(packed)
    key_gradient_kernel[(len(reader_starts) - 1, triton.cdiv(packed.block_size, sizes["KEYS"]))](
        *(q, k, v, *others, readers, reader_starts, packed.q_starts, packed.k_starts),
        *(packed.scale, kv_heads, group, int(packed.causal), packed.most_blocks),
        **sizes,
    )


def _readers_of_blocks(packed: Packed) -> tuple[Tensor, Tensor]:
    """Invert the selection: the tokens that see each (sequence, KV head, block), and offsets."""
    tokens, kv_heads, width = packed.indices.shape
    device = packed.indices.device
    token = torch.arange(tokens, device=device)[:, None, None]
    head = torch.arange(kv_heads, device=device)[:, None]
    sequence = packed.sequence_of_token().long()[:, None, None]
    last_key = packed.k_starts.diff()[sequence] - 1
    if packed.causal:
        last_key = last_key - (packed.q_starts[sequence + 1] - 1 - token)
    live = (packed.indices >= 0) & (packed.indices <= last_key // packed.block_size)
    live &= torch.arange(width, device=device) < packed.counts[..., None]

    owner = (sequence * kv_heads + head) * packed.most_blocks + packed.indices
    stride = tokens + 1
    pairs = (owner * stride + token)[live].unique()  # sorted, and a repeated block counts once
    owners = torch.arange(len(packed.q_lens) * kv_heads * packed.most_blocks + 1, device=device)
    return pairs % stride, torch.searchsorted(pairs, owners * stride, out_int32=True)
