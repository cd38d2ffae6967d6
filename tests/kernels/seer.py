"""Kernels in SeerAttention's signatures, as users would write them. `wrong` halves the scale."""

import itertools

import torch


def _logits(q, k, scale):
    """[Hq, Tq, Tk], causal."""
    k = k.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    logits = scale * torch.einsum("ihd,jhd->hij", q.float(), k)
    future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1 + len(k) - len(q))
    return logits.masked_fill(future, -torch.inf)


def _weighted(logits, v):
    values = v.float().repeat_interleave(len(logits) // v.shape[1], dim=1)
    return torch.einsum("hij,jhd->ihd", logits.softmax(dim=2), values).to(v.dtype)


def _masked(query_block, q, k, v, cu_k, cu_q, scale, block_mask, block_size):
    outs = []
    for n, mask in enumerate(block_mask):
        queries, keys = slice(*cu_q[n : n + 2].tolist()), slice(*cu_k[n : n + 2].tolist())
        logits = _logits(q[queries], k[keys], scale)
        for dim, repeats in enumerate((len(logits) // len(mask), query_block, block_size)):
            mask = mask.repeat_interleave(repeats, dim).narrow(dim, 0, logits.shape[dim])
        outs.append(_weighted(logits.masked_fill(~mask, -torch.inf), v[keys]))
    return torch.cat(outs)


def mask1d(q, k, v, cu_k, cu_q, longest, scale, mask, block_size, wrong=False):
    return _masked(1, q, k, v, cu_k, cu_q, scale / (1 + wrong), mask, block_size)


def mask1d_simulate(q, k, v, cu_k, cu_q, longest, scale, mask, block_size, wrong=False):
    assert q.shape[1] == k.shape[1] == mask.shape[1]
    return mask1d(q, k, v, cu_k, cu_q, longest, scale, mask, block_size, wrong)


def mask2d(q, k, v, cu_k, cu_q, longest, scale, mask, block_size, wrong=False):
    return _masked(block_size, q, k, v, cu_k, cu_q, scale / (1 + wrong), mask, block_size)


def decode(q, k, v, cache_seqlens, block_indices, block_size, sm_scale, wrong=False):
    outs = []
    for n, length in enumerate(cache_seqlens.tolist()):
        logits = _logits(q[n, None], k[n, :length], sm_scale / (1 + wrong))
        blocks = torch.arange(length, device=q.device) // block_size
        mask = (block_indices[n, ..., None] == blocks).any(dim=1, keepdim=True)
        mask = mask.repeat_interleave(len(logits) // len(mask), dim=0)
        outs.append(_weighted(logits.masked_fill(~mask, -torch.inf), v[n, :length]))
    return torch.cat(outs)


def pooling(q, k, cu_seqlens, longest, scale, block_size, wrong=False):
    blocks, pool1d = -(-longest // block_size), []
    pool2d = q.new_zeros(len(cu_seqlens) - 1, q.shape[1], blocks, blocks)
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        p = _logits(q[start:end], k[start:end], scale / (1 + wrong)).softmax(dim=2)
        p = torch.nn.functional.pad(p, (0, blocks * block_size - len(p[0])) * 2)
        by_token = p.unflatten(2, (blocks, block_size)).amax(dim=3)
        tiles = by_token.unflatten(1, (blocks, block_size)).amax(dim=2)
        pool2d[n] = tiles / (tiles.sum(dim=2, keepdim=True) + 1e-6)
        pool1d.append(by_token[:, : end - start, : -((start - end) // block_size)].to(q.dtype))
    return pool2d, pool1d


def pooling_in_batches_of_one(q, k, cu_seqlens, longest, scale, block_size):
    pool2d, pool1d = pooling(q, k, cu_seqlens, longest, scale, block_size)
    return pool2d, [one[None] for one in pool1d]
