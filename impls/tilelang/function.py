"""The autograd function round the TileLang kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import CuSeqlens, Packed, dense, pack, unpack
from sparsecheck.impls.presets.tuning import AS_TUNED, Choices
from sparsecheck.impls.tilelang.backward import key_gradient_kernel, query_gradient_kernel
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.forward import forward_kernel
from sparsecheck.impls.tilelang.operands import config_for, operands, tuned
from sparsecheck.impls.tilelang.readers import find_readers
from sparsecheck.impls.tilelang.tables import places_of_rows, reach_of_tokens
from sparsecheck.impls.tilelang.walks import plan_walks


def tilelang_nsa(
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
    flat_q, k, v, packed = pack(
        q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal
    )
    inputs = operands(flat_q.unflatten(1, (k.shape[1], -1)), k, v)
    with torch.cuda.device_of(q):
        out, lse = _Attention.apply(*inputs, packed, tuning)  # type: ignore[no-untyped-call]
    return unpack(out, lse, q)


class _Attention(torch.autograd.Function):
    """q: [query tokens, Hkv, group, D]; k: [key tokens, Hkv, D]; v: [key tokens, Hkv, Dv]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, packed: Packed, tuning: Choices
    ) -> tuple[Tensor, Tensor]:
        is_whole = not any(length % packed.block_size for length in packed.k_lens[:-1])
        config = tuned(config_for(q, v, packed.block_size), tuning, ends_with_blocks=is_whole)
        ctx.config, ctx.packed = config.for_backward, packed
        ctx.has_work = len(k) > 0 and packed.indices.numel() > 0  # TileLang rejects empty tensors
        out = q.new_empty(*q.shape[:3], v.shape[-1])
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        reach = reach_of_tokens(packed)
        if ctx.has_work:
            ctx.walks = plan_walks(packed, reach, q.shape[2])
            inputs = q.detach(), k.detach(), v.detach(), reach, *ctx.walks
            compiled(forward_kernel, config)(*inputs, out, lse, packed.scale)
        else:
            out.zero_()
            lse.fill_(-torch.inf)
        ctx.save_for_backward(q, k, v, out, lse, reach)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, reach = (tensor.detach() for tensor in ctx.saved_tensors)
        if not ctx.has_work:
            return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v), None, None
        packed = ctx.packed
        delta = (grad_out.float() * out).sum(dim=3) - grad_lse
        delta.masked_fill_(lse == -torch.inf, 0.0)  # an empty row has no gradient, whatever arrives
        grad_out, delta, grad_q = dense(grad_out.detach()), dense(delta), torch.empty_like(q)
        compiled(query_gradient_kernel, ctx.config)(
            q, k, v, grad_out, lse, delta, reach, *ctx.walks, grad_q, packed.scale
        )

        group, rows = q.shape[2], ctx.config.gathered_rows
        readers = find_readers(packed, reach, group)
        part_k, part_v = (
            lse.new_empty(len(readers.pieces), packed.block_size, x.shape[2]) for x in (k, v)
        )
        compiled(key_gradient_kernel, ctx.config)(
            *(tensor.flatten(0, 2) for tensor in (q, grad_out, lse, delta)),
            *(k, v, places_of_rows(rows, group, reach), readers.tokens, readers.pieces),
            *(part_k, part_v, packed.scale, max(rows // group, 1)),
        )
        grad_k = readers.summed(part_k, like=k)
        del part_k  # twice the size of k
        return grad_q, grad_k, readers.summed(part_v, like=v), None, None
