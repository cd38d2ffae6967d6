"""Kernels whose one fault looks like another on a small case."""

import torch
from nearly_right import _with, right
from torch.nn.functional import pad

adds_in_half = _with(rounds_sums_after=1)


def detaches_k_and_v(q, k, v, block_indices, block_size, scale):
    return right(q, k.detach() + 0 * k, v.detach() + 0 * v, block_indices, block_size, scale)


def shifts_by_scratch(q, k, v, block_indices, block_size, scale):
    """As on a GPU, the NaN that comes out is not the one that went in."""
    out = right(q, k, v, block_indices, block_size, scale).detach()
    return torch.where(torch.empty_like(out).isnan(), torch.nan, out)


def mask_row_lacks_the_past(
    q, k, v, cu_seqlens_k, cu_seqlens_q, max_seqlen, scale, block_mask, block_size
):
    """It keeps a row for every block of keys, and reads that of the query's index."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    cuts = ((q.float(), cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    outs = []
    for mask, *tensors in zip(
        block_mask, *(x.split(cu.diff().tolist()) for x, cu in cuts), strict=True
    ):
        rows, keys = (torch.arange(len(x)) for x in tensors[:2])
        past = len(keys) - len(rows)
        square = pad(mask, (0, 0, past // block_size, 0))
        seen = square[:, rows // block_size][..., keys // block_size] & (
            keys <= rows[:, None] + past
        )
        logits = scale * torch.einsum("ihd,jhd->hij", *tensors[:2])
        p = logits.masked_fill(~seen, -torch.inf).softmax(dim=2).nan_to_num()
        outs.append(torch.einsum("hij,jhd->ihd", p, tensors[2]))
    return torch.cat(outs).to(q.dtype)


def trusts_bits_past_the_end(
    q, k_cache, v_cache, cache_seqlens, block_size, block_mask, num_splits
):
    """An empty split is skipped. One whose only bits lie past the end is not, and gives NaN."""
    k, v = (
        x.float().repeat_interleave(q.shape[1] // x.shape[2], dim=2) for x in (k_cache, v_cache)
    )
    keys, mask = (
        torch.arange(k.shape[1]),
        block_mask.repeat_interleave(q.shape[1] // k_cache.shape[2], 1),
    )
    is_set = mask[..., keys // block_size].bool()
    seen = is_set & (keys < cache_seqlens[:, None, None])
    logits = torch.einsum("bhd,bjhd->bhj", q.float(), k) * q.shape[2] ** -0.5
    p = logits.masked_fill(~seen, -torch.inf).softmax(dim=2).nan_to_num()
    out = torch.einsum("bhj,bjhd->bhd", p, v)
    for blocks in torch.arange(mask.shape[2]).tensor_split(num_splits):
        own = torch.isin(keys // block_size, blocks)
        out[(is_set & own).any(dim=2) & ~(seen & own).any(dim=2)] = torch.nan
    return out.to(q.dtype)


class _PadsKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale):
        logits = scale * q @ k.mT
        out = logits.softmax(dim=3) @ v
        ctx.save_for_backward(q, k, v, out, logits.logsumexp(dim=3, keepdim=True))
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx, grad_out):
        q, k, v, out, lse = ctx.saved_tensors
        keys = k.shape[2]
        k, v = (pad(x, (0, 0, 0, -keys % 16)) for x in (k, v))
        p = (ctx.scale * q @ k.mT - lse).exp()
        ds = ctx.scale * p * (grad_out @ v.mT - (grad_out * out).sum(3, keepdim=True))
        return ds @ k, (ds.mT @ q)[:, :, :keys], (p.mT @ grad_out)[:, :, :keys], None


def backward_pads_keys(query, key, value, is_causal, scale):
    return _PadsKeys.apply(query.float(), key.float(), value.float(), scale).to(query.dtype)


def _whole_tiles(q, k, v, block_indices, block_size, scale, tiled):
    """The last partial tile of one axis is never computed."""
    axis, tile = {"queries": (1, 256), "heads": (2, 32), "channels": (3, 128)}[tiled]
    out = right(q, k, v, block_indices, block_size, scale)
    return out.index_fill(axis, torch.arange(out.shape[axis])[out.shape[axis] // tile * tile :], 0)


def whole_tiles_of_queries(q, k, v, block_indices, block_size, scale):
    return _whole_tiles(q, k, v, block_indices, block_size, scale, "queries")


def whole_tiles_of_heads(q, k, v, block_indices, block_size, scale):
    return _whole_tiles(q, k, v, block_indices, block_size, scale, "heads")


def whole_tiles_of_channels(q, k, v, block_indices, block_size, scale):
    return _whole_tiles(q, k, v, block_indices, block_size, scale, "channels")
