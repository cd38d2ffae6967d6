"""Kernels in the presets' signatures, as users would write them. `wrong` halves the scale."""

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from sparsecheck.impls.torch import torch_dsa


def _attend(q, k, v, mask, scale, sinks=None):
    """[B, T, heads, channels], with a mask that broadcasts to [B, Hq, Tq, Tk]. Gives out, LSE."""
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    logits = (scale * torch.einsum("bihd,bjhd->bhij", q.float(), k)).masked_fill(~mask, -1e30)
    sink = torch.tensor([-1e20], device=q.device) if sinks is None else sinks.float()
    logits = torch.cat([logits, sink[:, None, None].expand(*logits.shape[:3], 1)], dim=3)
    out = torch.einsum("bhij,bjhd->bihd", logits.softmax(dim=3)[..., :-1], v)
    return out.to(q.dtype), logits.logsumexp(dim=3)


def _behind(q, k):
    rows, keys = (torch.arange(-x.shape[1], 0, device=q.device) for x in (q, k))
    return rows[:, None] - keys


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    sinks=None,
    wrong=False,
):
    left, right = (size if size >= 0 else 10**9 for size in window_size)
    mask = (_behind(q, k) <= left) & (_behind(q, k) >= (0 if causal else -right))
    return _attend(q, k, v, mask, softmax_scale / (1 + wrong), sinks)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    wrong=False,
):
    cuts = ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    sequences = zip(*(x[None].split(cu.diff().tolist(), dim=1) for x, cu in cuts), strict=True)
    results = [flash_attn_func(*one, 0.0, softmax_scale, causal, wrong=wrong) for one in sequences]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, dim=1)[0], torch.cat(lses, dim=2)[0]


def sdpa(query, key, value, is_causal=False, scale=None, enable_gqa=False, wrong=False):
    inputs, scale = (x.double() for x in (query, key, value)), scale / (1 + wrong)
    out = scaled_dot_product_attention(
        *inputs, None, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out.to(query.dtype)


def sparse_mla(q, kv, indices, sm_scale, d_v, wrong=False):
    named = (indices[..., None] == torch.arange(kv.shape[1], device=q.device)).any(dim=3)
    mask = named.transpose(1, 2) & (_behind(q, kv) >= 0)
    kv = kv.float()  # so that its two gradients are added before they are rounded
    return _attend(q, kv, kv[..., :d_v], mask, sm_scale / (1 + wrong))[0]


def mla_decode(q, kv_cache, cache_seqlens, sm_scale, d_v, wrong=False):
    mask = torch.arange(kv_cache.shape[1], device=q.device) < cache_seqlens[:, None, None, None]
    return _attend(q[:, None], kv_cache, kv_cache[..., :d_v], mask, sm_scale / (1 + wrong))[0][:, 0]


def vertical_slash(query, key, value, v_idx, s_idx, sm_scale, wrong=False):
    """With literal diagonals."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    keys, behind = torch.arange(k.shape[1], device=q.device), _behind(q, k)
    on_column = (v_idx[..., None] == keys).any(dim=2)[:, :, None]
    mask = (on_column | (s_idx[..., None, None] == behind).any(dim=2)) & (behind >= 0)
    return _attend(q, k, v, mask, sm_scale / (1 + wrong))[0].transpose(1, 2)


def _inside(starts, ends, keys):
    key = torch.arange(keys, device=starts.device)
    return (starts[:, None] <= key) & (key < ends[:, None])


def indexer(q, kv, kv_scales, weights, cu_seqlen_ks, cu_seqlen_ke, wrong=False):
    logits = torch.einsum("ih,ihj->ij", weights, (q.float() @ kv.float().T).relu()) * kv_scales
    return logits.where(_inside(cu_seqlen_ks, cu_seqlen_ke, len(kv)), -torch.inf) / (1 + wrong)


def topk(scores, starts, ends, k, wrong=False):
    """`wrong` ranks by size."""
    ranks = (scores.abs() if wrong else scores).where(
        _inside(starts, ends, scores.shape[1]), -torch.inf
    )
    values, indices = pad(ranks, (0, k), value=-torch.inf).topk(k)
    return values, indices.where(values > -torch.inf, -1)


def nsa_full(q, k, v, g_cmp, g_slc, block_counts, block_size, scale, wrong=False):
    """Its choice of blocks is noisy, as a half-precision one is."""
    dtype, scale, behind = q.dtype, scale / (1 + wrong), _behind(q, k)
    q, k, v = q.float(), k.float(), v.float()
    k_cmp, v_cmp = (
        torch.stack([part.mean(dim=1) for part in x.split(block_size, dim=1)], dim=1)
        for x in (k, v)
    )
    into = behind[:, ::block_size]
    o_cmp, lse = _attend(q, k_cmp, v_cmp, into >= block_size - 1, scale)
    rounded = k_cmp.to(dtype).float().repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    p = (scale * torch.einsum("bihd,bjhd->bhij", q, rounded) - lse[..., None]).exp()
    ranks = (
        p.unflatten(1, (k.shape[2], -1)).sum(dim=2).masked_fill(into < 2 * block_size, torch.inf)
    )
    ranks[..., 0] = torch.inf
    best = ranks.masked_fill(into < 0, -1).topk(min(block_counts, into.shape[1])).indices
    chosen = (best[..., None] == torch.arange(k.shape[1], device=q.device) // block_size).any(dim=3)
    mask = chosen.repeat_interleave(q.shape[2] // k.shape[2], dim=1) & (behind >= 0)
    o_slc, _ = _attend(q, k, v, mask, scale)
    indices = best.where(ranks.masked_fill(into < 0, -1).gather(3, best) >= 0, -1).transpose(1, 2)
    indices = torch.nn.functional.pad(indices, (0, block_counts - best.shape[3]), value=-1)
    return (g_cmp[..., None] * o_cmp + g_slc[..., None] * o_slc).to(dtype), indices


def nsa_full_without_indices(q, k, v, g_cmp, g_slc, block_counts, block_size, scale):
    return nsa_full(q, k, v, g_cmp, g_slc, block_counts, block_size, scale)[0]


def flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens, softmax_scale, causal, wrong=False):
    sequences = zip(q[:, None], k_cache[:, None], v_cache[:, None], cache_seqlens, strict=True)
    outs = [
        flash_attn_func(q, k[:, :n], v[:, :n], 0.0, softmax_scale, causal, wrong=wrong)[0]
        for q, k, v, n in sequences
    ]
    return torch.cat(outs)


def merge(partial_out, partial_lse, wrong=False):
    """`wrong` halves out."""
    weights = partial_lse.softmax(dim=2).nan_to_num()[..., None]
    return ((weights * partial_out).sum(dim=2) / (1 + wrong)).to(partial_out.dtype)


def dsa(*tensors, value_dim, top_k, scale, wrong=False):
    return torch_dsa(*tensors, value_dim, top_k, scale / (1 + wrong))
