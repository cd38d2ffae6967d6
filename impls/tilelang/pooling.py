"""The pooled attention maps, in TileLang. It has the `pooling` preset's signature."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsecheck.impls.adapter.maps import by_sequence
from sparsecheck.impls.presets.signatures import Maps
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.config import LOWEST
from sparsecheck.impls.tilelang.operands import config_for, operands, spans_of
from sparsecheck.impls.tilelang.pooling_kernels import block_maxima_kernel, pool_rows_kernel


def tilelang_pooling(
    q: Tensor, k: Tensor, cu_seqlens: Tensor, max_seqlen: int, scale: float, block_size: int
) -> Maps:
    (tokens, heads, _), dtype = q.shape, q.dtype
    group, blocks = heads // k.shape[1], -(-max_seqlen // block_size)
    q, k = operands(q, k)
    config, spans = config_for(q, k, block_size), spans_of(cu_seqlens)
    maxima = q.new_full((tokens, heads, blocks), LOWEST, dtype=torch.float32)
    lse = maxima.new_empty(tokens, heads)

    def pooled(firsts: Tensor, counts: Tensor, stride: int, *, normalises: bool) -> Tensor:
        """The shape of `firsts`, and then the blocks."""
        result = q.new_empty(firsts.numel(), blocks)
        runs = torch.stack(torch.broadcast_tensors(firsts, counts), dim=-1).int().view(-1, 2)
        if tokens:
            any_sizes = replace(config, head_dim=0, value_dim=0, block_size=0)
            compiled(pool_rows_kernel, any_sizes)(
                maxima.flatten(0, 1), lse.flatten(), runs, result, stride, int(normalises)
            )
        return result.view(*firsts.shape, blocks).to(dtype)

    def steps(end: int, step: int = 1) -> Tensor:
        return torch.arange(0, end, step, device=q.device)

    starts, lengths, offsets = *spans.T[..., None, None], steps(max_seqlen, block_size)
    first_rows = (starts + offsets) * heads + steps(heads)[:, None]
    with torch.cuda.device_of(q):
        if tokens:  # TileLang rejects empty tensors
            compiled(block_maxima_kernel, config)(q, k, spans, maxima, lse, scale, group)
        pool2d = pooled(
            first_rows, (lengths - offsets).clamp(0, block_size), heads, normalises=True
        )
        by_token = (
            pooled(
                steps(tokens * heads, run), offsets.new_tensor(run), 1, normalises=normalises
            ).unflatten(0, (tokens, heads // run))
            for run, normalises in ((1, False), (group, True))
        )
        pool1d, target = (by_sequence(m, spans[:, 1].tolist(), block_size) for m in by_token)
    return pool2d, pool1d, target
