"""The autograd function round the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import CuSeqlens, Packed, dense, pack, unpack
from sparsecheck.impls.presets.tuning import AS_TUNED, Choices
from sparsecheck.impls.triton.backward import (
    key_gradient_kernel,
    query_gradient_kernel,
    sum_pieces_kernel,
)
from sparsecheck.impls.triton.block_steps import TERMS
from sparsecheck.impls.triton.forward import forward_kernel
from sparsecheck.impls.triton.operands import by_tiles, operands
from sparsecheck.impls.triton.readers import find_readers
from sparsecheck.impls.triton.sizes import (
    FORWARD,
    KEY_GRADIENT,
    QUERY_GRADIENT,
    ROWS,
    options,
    padded,
    tile_sizes,
)
from sparsecheck.impls.triton.walks import Walks, plan_walks

_SUMMED_KEYS = 16  # in one program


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
    tuning: Choices = AS_TUNED,
) -> tuple[Tensor, Tensor]:
    """Returns out [B, Tq, Hq, Dv] and LSE [B, Tq, Hq]. Arguments as in `Case.from_nsa`."""
    *flat, packed = pack(
        q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal
    )
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(*operands(*flat), packed, options(tuning))  # type: ignore[no-untyped-call]
    return unpack(out, lse, q)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, packed: Packed, chosen: dict[str, int]
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.tables, ctx.chosen = (packed, plan_walks(packed, q.shape[1] // k.shape[1])), chosen
        _follow_walks(forward_kernel, FORWARD | chosen, (q, k, v, out, lse), *ctx.tables)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grad_out, grad_q = dense(grad_out), torch.empty_like(q)
        terms = lse.new_empty(*lse.shape, TERMS.value)
        tensors = q, k, v, out, lse, grad_out, dense(grad_lse), terms, grad_q
        _follow_walks(query_gradient_kernel, QUERY_GRADIENT | ctx.chosen, tensors, *ctx.tables)
        row_data = grad_out, terms
        return grad_q, *_key_gradients(q, k, v, row_data, ctx.tables[0], ctx.chosen), None, None


def _follow_walks(
    kernel: Any, tuning: dict[str, int], tensors: tuple[Tensor, ...], packed: Packed, walks: Walks
) -> None:
    q, k, v, *others = tensors
    sizes = tile_sizes(q.shape[2], v.shape[2], packed.block_size)
    kv_heads, group, width = k.shape[1], q.shape[1] // k.shape[1], packed.indices.shape[2]
    if walks.programs:
        kernel[(walks.programs, triton.cdiv(group, ROWS))](
            *(q, by_tiles(k, sizes["KEYS"]), by_tiles(v, sizes["KEYS"]), *others),
            *(walks.blocks, walks.members, walks.lengths, walks.seats),
            *(packed.q_starts, packed.k_starts, packed.scale, kv_heads, group, width),
            *(int(packed.causal), walks.tiles, walks.tile_tokens),
            **sizes | tuning,
        )


def _key_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    row_data: tuple[Tensor, ...],
    packed: Packed,
    chosen: dict[str, int],
) -> list[Tensor]:
    if not (len(k) and packed.indices.numel()):
        return [torch.zeros_like(k), torch.zeros_like(v)]
    kv_heads, group, size = k.shape[1], q.shape[1] // k.shape[1], packed.block_size
    sizes, readers = tile_sizes(q.shape[2], v.shape[2], size), find_readers(packed, group)
    owners, pieces = len(readers.starts) - 1, len(readers.piece_owners)
    parts = [q.new_empty(pieces, size, x.shape[2], dtype=torch.float32) for x in (k, v)]
    key_gradient_kernel[(pieces, triton.cdiv(size, sizes["KEYS"]))](
        *(q, k, v, *row_data, *parts),
        *(readers.tokens, readers.starts, readers.piece_starts, readers.piece_owners),
        *(packed.k_starts, packed.scale, kv_heads, group),
        *(packed.most_blocks, owners, readers.piece_size),
        **sizes | KEY_GRADIENT | chosen,
    )
    gradients = [torch.empty_like(k), torch.empty_like(v)]
    for part, gradient in zip(parts, gradients, strict=True):
        sum_pieces_kernel[(owners, triton.cdiv(size, _SUMMED_KEYS))](
            *(part, gradient, readers.piece_starts, packed.k_starts, kv_heads, packed.most_blocks),
            *(size, part.shape[2], padded(part.shape[2]), _SUMMED_KEYS),
        )
    return gradients
