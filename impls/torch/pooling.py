"""The pooled attention maps, from the whole matrix. It has the `pooling` preset's signature."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from sparsecheck.impls.presets.signatures import Maps
from sparsecheck.impls.torch.attention import require_room


def torch_pooling(
    q: Tensor, k: Tensor, cu_seqlens: Tensor, max_seqlen: int, scale: float, block_size: int
) -> Maps:
    lengths, blocks = cu_seqlens.diff().tolist(), -(-max_seqlen // block_size)
    require_room(q, lengths, lengths)
    heads, kv_heads = q.shape[1], k.shape[1]
    pool2d, pool1d, targets = q.new_zeros(len(lengths), heads, blocks, blocks), [], []
    for tiles, queries, keys in zip(pool2d, q.split(lengths), k.split(lengths), strict=True):
        if not len(queries):
            pool1d.append(q.new_zeros(heads, 0, 0))
            targets.append(q.new_zeros(kv_heads, 0, 0))
            continue
        keys = keys.float().repeat_interleave(heads // kv_heads, dim=1)
        logits = scale * torch.einsum("ihd,jhd->hij", queries.float(), keys)
        future = torch.ones_like(logits, dtype=torch.bool).triu(1)
        p = logits.masked_fill(future, -torch.inf).softmax(dim=2)
        by_token = max_pool2d(p, (1, block_size), ceil_mode=True)
        by_tile = _normalised(max_pool2d(p, block_size, ceil_mode=True))
        tiles[:, : by_tile.shape[1], : by_tile.shape[2]] = by_tile
        pool1d.append(by_token.to(q.dtype))
        targets.append(_normalised(by_token.unflatten(0, (kv_heads, -1)).amax(dim=1)).to(q.dtype))
    return pool2d, pool1d, targets


def _normalised(rows: Tensor) -> Tensor:
    return rows / (rows.sum(dim=2, keepdim=True) + 1e-6)
