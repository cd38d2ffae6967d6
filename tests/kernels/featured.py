"""Kernels with features, written as users write them. Each wrong one has shipped somewhere."""

import functools

import torch

import sparsecheck
from sparsecheck import Domain


def visible(q, k, causal, window_size=(-1, -1)):
    """[Tq, Tk]"""
    behind = torch.arange(-len(q), 0, device=q.device)[:, None] - torch.arange(
        -len(k), 0, device=q.device
    )
    left, right = (torch.inf if size < 0 else size for size in window_size)
    return (behind <= left) & (-behind <= (0 if causal else right))


def products(q, k):
    """[Hq, Tq, Tk] of [T, H, D] each."""
    return torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(q.shape[1] // k.shape[1], dim=1))


def attend(logits, v):
    """Returns out [Tq, Hq, Dv] in float32, and the LSE [Hq, Tq]. An empty row gives 0 and -inf."""
    is_empty = (logits == -torch.inf).all(dim=2, keepdim=True)
    p = logits.masked_fill(is_empty, 0).softmax(dim=2).masked_fill(is_empty, 0)
    v = v.float().repeat_interleave(len(p) // v.shape[1], dim=1)
    return torch.einsum("hij,jhd->ihd", p, v), logits.detach().logsumexp(dim=2)


def _flash(capped, q, k, v, softmax_scale, causal, softcap=0.0):
    def one(q, k, v):
        logits = capped(q, k, softmax_scale, softcap)
        return attend(logits.masked_fill(~visible(q, k, causal), -torch.inf), v)[0]

    return torch.stack([*map(one, q, k, v)]).to(q.dtype)


def _right_cap(q, k, scale, cap):
    logits = products(q.float(), k.float()) * scale
    return cap * (logits / cap).tanh() if cap else logits


def _cap_times_x(q, k, scale, cap):
    logits = products(q.float(), k.float()) * scale
    return logits / cap * (logits / cap).tanh() if cap else logits


def _eager_cap(q, k, scale, cap):
    """Every step is rounded, as in a model's plain code."""
    logits = products(q.float(), k.float()).to(q.dtype) * scale
    return ((logits / cap).tanh() * cap if cap else logits).float()


right_cap = functools.partial(_flash, _right_cap)
cap_times_x = functools.partial(_flash, _cap_times_x)
eager_cap = functools.partial(_flash, _eager_cap)


def _with_kvcache(
    q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, cache_leftpad=None, block_table=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None, sinks=None,
    num_splits=0, return_softmax_lse=False, *, sinks_in_each_split,
):  # fmt: skip
    outs, lses = [], []
    for b, queries in enumerate(q):
        first, end = 0 if cache_leftpad is None else int(cache_leftpad[b]), int(cache_seqlens[b])
        places = torch.arange(first, end + len(queries) * (k is not None), device=q.device)
        size = k_cache.shape[1]
        pages = (
            torch.full_like(places, b) if block_table is None else block_table[b, places // size]
        )
        at = pages.long(), places % size
        for cache, new in ((k_cache, k), (v_cache, v)) if k is not None else ():
            cache[at[0][end:], at[1][end:]] = new[b]
        keys, values = k_cache[at], v_cache[at]
        logits = products(queries.float(), keys.float()) * softmax_scale
        if alibi_slopes is not None:
            distances = (places[-len(queries) :, None] - places).abs() if len(places) else places
            logits -= alibi_slopes.expand(len(q), -1)[b, :, None, None] * distances
        shown = visible(queries, keys, causal, window_size)
        out, lse = attend(logits.masked_fill(~shown, -torch.inf), values)
        if sinks is not None:
            times = torch.tensor(num_splits if sinks_in_each_split else 1.0)
            lse, of_keys = lse.logaddexp(sinks.float()[:, None] + times.log()), lse
            out *= (of_keys - lse).exp().T[..., None]
        outs.append(out.to(q.dtype))
        lses.append(lse)
    return (torch.stack(outs), torch.stack(lses)) if return_softmax_lse else torch.stack(outs)


right_kvcache = functools.partial(_with_kvcache, sinks_in_each_split=False)
sink_in_each_split = functools.partial(_with_kvcache, sinks_in_each_split=True)


def _mla(empty_split):
    @sparsecheck.adapter(Domain(op="mla-decode", queries="one,few", splits=1))
    def kernel(case):
        t, outs = case.tensors("bthd"), []
        for q, cache, length in zip(t.q, t.k, t.cache_seqlens, strict=True):
            kv = cache[:length].float()
            logits = products(q.float(), kv) * case.scale
            logits = logits.masked_fill(~visible(q, kv, causal=True), -torch.inf)
            splits = zip(logits.split(64, dim=2), kv[..., : case.value_dim].split(64), strict=True)
            parts, lses = map(torch.stack, zip(*(attend(*split) for split in splits), strict=True))
            parts[lses.mT == -torch.inf] = empty_split
            outs.append((lses.softmax(dim=0).mT[..., None] * parts).sum(dim=0))
        return torch.stack(outs).to(case.dtype)

    return kernel


right_mla, hidden_split_is_nan = _mla(0.0), _mla(torch.nan)


def _variable(lengths_in_backward):
    tiles = {"blocks": "tiles", "blocks_as": "mask", "block_size": 64, "future_blocks": True}

    @sparsecheck.adapter(Domain(op="attention", causal=False, variable_blocks=True, **tiles))
    def kernel(case):
        t = case.tensors("bthd")
        token = torch.arange(case.k_len, device=case.device)
        block, within = token // 64, token % 64

        def one(q, k, v, selected, lengths):
            logits = products(q.float(), k.float()) * case.scale
            is_shown = selected[:, block][..., block] & (within < lengths[block])
            logits = logits.masked_fill(~is_shown, -torch.inf)
            is_kept = within < lengths_in_backward(lengths, block)
            return attend(logits.where(is_kept, logits.detach()), v)[0]

        return torch.stack([*map(one, t.q, t.k, t.v, t.block_mask, t.block_lengths)]).to(case.dtype)

    return kernel


right_variable = _variable(lambda lengths, block: lengths[block])
backward_has_another_length = _variable(lambda lengths, block: lengths[block, None])
