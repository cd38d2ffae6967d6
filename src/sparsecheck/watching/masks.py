"""Turn sdpa's `attn_mask` into the plainest features that say the same."""

import torch
from torch import Tensor

from sparsecheck.watching.dialects import Arguments


def features_of(mask: Tensor, q: Tensor, k: Tensor, *, is_learnt: bool) -> Arguments:
    """mask broadcasts to [B, Tq, Hq, Tk]; q: [B, Tq, Hq, D]; k: [B, Tk, Hkv, D].

    A bias has a number for each pair in each head, and is never sampled. So it is the last resort.
    """
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    is_flags = mask.dtype is torch.bool
    shown = mask if is_flags else mask == 0
    only_hides = is_flags or (not is_learnt and bool((shown | (mask == -torch.inf)).all()))
    if only_hides and bool((shown == shown[:, :, :1]).all()):
        rows = shown[:, :, 0].expand(batch, queries, keys)
        by_key, earlier = rows.any(dim=1), keys - queries
        is_uniform = (rows == by_key[:, None]).all(dim=1).all(dim=0)
        key_mask = {} if by_key.all() else {"key_mask": by_key[:, None].expand(-1, kv_heads, -1)}
        if is_uniform.all():
            return key_mask
        if earlier >= 0 and is_uniform[:earlier].all():  # a tree covers the queries' own keys
            return {"tree_mask": rows[:, :, earlier:]} | (key_mask if earlier else {})
    bias = torch.where(mask, 0.0, -torch.inf).to(q.dtype) if is_flags else mask
    return {"bias": bias.expand(batch, queries, heads, keys)}
