"""All of NSA in TileLang, from general attention, top-k and selected attention."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.signatures import FullNsaArguments, takes
from sparsecheck.impls.tilelang.attention import attend
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.compression_kernels import block_means_kernel, importance_kernel
from sparsecheck.impls.tilelang.function import tilelang_nsa
from sparsecheck.impls.tilelang.operands import config_for, config_for_any_size, operands
from sparsecheck.impls.tilelang.ranges import band_ranges, cut_sequences, locate_queries, tiles_of
from sparsecheck.impls.tilelang.topk import tilelang_topk


@takes(FullNsaArguments)
def tilelang_nsa_full(x: FullNsaArguments) -> dict[str, Tensor]:
    if (x.cu_seqlens_q.diff() > x.cu_seqlens_k.diff()).any():
        raise NotImplementedError("a sequence has more queries than keys; expected at most as many")
    starts, size = (x.cu_seqlens_q, x.cu_seqlens_k), x.block_size
    block_starts = pad(((x.cu_seqlens_k.diff() + size - 1) // size).cumsum(0), (1, 0))
    spans = torch.stack(cut_sequences(x.cu_seqlens_k, size, int(block_starts[-1])), dim=1).int()
    sequence, position = locate_queries(*starts, len(x.q))
    last_complete = (position + 1) // size - 1
    ranges = band_ranges(block_starts, sequence, last_complete, lookahead=0)
    whole = AttentionArguments(x.q, x.k, x.v, x.cu_seqlens_q, x.scale, x.cu_seqlens_k)

    with torch.cuda.device_of(x.q):
        k_cmp, v_cmp = (
            _BlockMeans.apply(tensor, spans).to(x.q.dtype)  # type: ignore[no-untyped-call]
            for tensor in operands(x.k, x.v)
        )
        compressed = whole._replace(k=k_cmp, v=v_cmp, cu_seqlens_k=block_starts)
        o_cmp, lse = attend(compressed, last_complete)
        indices = _select(x, k_cmp.detach(), lse.detach(), ranges, position // size)
    o_slc, _ = tilelang_nsa(
        *(x.q[None], x.k[None], x.v[None], indices[None]),
        block_size=size,
        scale=x.scale,
        cu_seqlens=starts,
    )
    branches = {"o_cmp": (x.g_cmp, o_cmp), "o_slc": (x.g_slc, o_slc[0])}
    if x.window is not None and x.g_swa is not None:
        branches["o_swa"] = x.g_swa, attend(whole._replace(window=x.window))[0]
    gated = [gate.float()[..., None] * o.float() for gate, o in branches.values()]
    out = sum(gated[1:], start=gated[0]).to(x.q.dtype)
    stages = {name: o for name, (_, o) in branches.items()}
    return {"out": out, "k_cmp": k_cmp, "v_cmp": v_cmp, "indices": indices, **stages}


def _select(
    x: FullNsaArguments, k_cmp: Tensor, lse: Tensor, ranges: Tensor, current: Tensor
) -> Tensor:
    """[query tokens, Hkv, top_k], from the compression's LSE and ranges, and each query's block."""
    (queries, heads, _), kv_heads = x.q.shape, k_cmp.shape[1]
    if not queries:  # TileLang rejects empty tensors
        return ranges.new_empty(0, kv_heads, x.top_k)
    q, k_cmp = operands(x.q.detach(), k_cmp)
    importance = lse.new_zeros(queries, kv_heads, int(current.max()) + 1)
    compiled(importance_kernel, config_for(q, k_cmp))(
        *(q, k_cmp, ranges, tiles_of(x.cu_seqlens_q, ranges), lse, importance),
        *(x.scale, heads // kv_heads),
    )
    scores, current = importance.flatten(0, 1), current.repeat_interleave(kv_heads)
    first = torch.zeros_like(current)
    forced = torch.stack([first, (current - 1).clamp(min=0), current], dim=1)
    scores.scatter_(1, forced, torch.inf)
    chosen: Tensor = tilelang_topk(scores, first, current + 1, x.top_k)
    return chosen.view(queries, kv_heads, x.top_k)


class _BlockMeans(torch.autograd.Function):
    """[key tokens, Hkv, channels] to [blocks, Hkv, channels]. Spans: [blocks, 2]."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, spans: Tensor) -> Tensor:
        ctx.keys, ctx.held = len(tensor), spans[:, 1]
        means = tensor.new_empty(len(spans), *tensor.shape[1:])
        if len(spans):
            compiled(block_means_kernel, config_for_any_size(tensor))(
                tensor.detach().flatten(1), spans, means.flatten(1)
            )
        return means

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_means: Tensor) -> tuple[Tensor, None]:
        shares = grad_means / ctx.held[:, None, None]
        return shares.repeat_interleave(ctx.held, dim=0, output_size=ctx.keys), None
