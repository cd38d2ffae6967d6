"""Attention over a latent tensor."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.signatures import MlaDecodeArguments, SparseMlaArguments, takes
from sparsecheck.impls.torch.attention import attend, by_sequence, distances, require_room
from sparsecheck.impls.torch.decode import cached_keys


@takes(SparseMlaArguments)
def torch_sparse_mla(x: SparseMlaArguments) -> tuple[Tensor, Tensor]:
    require_room(x.q, x.cu_seqlens_q.diff().tolist(), x.cu_seqlens_k.diff().tolist())
    queries, lists = (by_sequence(t, x.cu_seqlens_q) for t in (x.q, x.indices.long()))
    results = []
    for q, ids, kv in zip(queries, lists, by_sequence(x.kv, x.cu_seqlens_k), strict=True):
        ids = ids.where((ids >= 0) & (ids < len(kv)), len(kv))
        times = ids.new_zeros(*ids.shape[:2], len(kv) + 1).scatter_add(2, ids, torch.ones_like(ids))
        times = times[..., :-1] * ((distances(q, kv) >= 0) | (not x.causal))
        results.append(attend(q, kv, kv[..., : x.value_dim], times, x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(x.q.dtype), lse


@takes(MlaDecodeArguments)
def torch_mla_decode(x: MlaDecodeArguments) -> tuple[Tensor, Tensor]:
    results = []
    for sequence, length in enumerate(x.cache_seqlens.tolist()):
        kv, _ = cached_keys(x.kv_cache, x.block_table, sequence, length, x.left_padded)
        q, mask = x.q[sequence, None].float(), kv.new_ones(1, kv.shape[1], length, dtype=torch.bool)
        results.append(attend(q, kv, kv[..., : x.value_dim], mask, x.scale))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out.to(x.q.dtype), lse
