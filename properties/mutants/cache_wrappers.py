"""Faults in how a cache lies in memory and is written, put round our dense torch kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.builtin import adapt_ours
from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.signatures import takes
from sparsecheck.impls.torch import torch_attention
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF


def _mutant(change: Callable[[AttentionArguments], Any]) -> Adapter:
    """Without a cache it is right."""

    def kernel(x: AttentionArguments) -> Any:
        return torch_attention(*x) if x.cache_seqlens is None else change(x)

    return adapt_ours(takes(AttentionArguments)(kernel), CAPABILITIES_OF["attention"])


def _with_strides(x: AttentionArguments, strides: Callable[[Tensor], list[int]]) -> Any:
    k, v = (cache.as_strided(cache.shape, strides(cache)) for cache in (x.k, x.v))
    return torch_attention(*x._replace(k=k, v=v))


def _is_heads_first(cache: Tensor) -> bool:
    return cache.stride(2) == cache.shape[1] * cache.stride(1) and cache.shape[2] > 1


def _is_fused(x: AttentionArguments) -> bool:
    return x.v.data_ptr() - x.k.data_ptr() == x.k.shape[3] * x.k.itemsize and _is_heads_first(x.k)


@_mutant
def heads_first_read_as_tokens_first(x: AttentionArguments) -> Any:
    def strides(cache: Tensor) -> list[int]:
        page, token, head, _ = cache.stride()
        is_plain = _is_heads_first(cache) and token == cache.shape[3]
        return [page, token * cache.shape[2], token, 1] if is_plain else [page, token, head, 1]

    return _with_strides(x, strides)


@_mutant
def fused_rows_read_as_plain(x: AttentionArguments) -> Any:
    if not _is_fused(x):
        return torch_attention(*x)
    return _with_strides(x, lambda cache: [cache.stride(0), cache.shape[3], cache.stride(2), 1])


@_mutant
def values_taken_to_follow_keys(x: AttentionArguments) -> Any:
    """In a fused cache, V is taken to start halfway along a row."""
    if not _is_fused(x):
        return torch_attention(*x)
    halfway = int(x.k.storage_offset()) + x.k.stride(1) // 2
    return torch_attention(*x._replace(v=x.v.as_strided(x.v.shape, x.v.stride(), halfway)))


@_mutant
def page_stride_from_the_shape(x: AttentionArguments) -> Any:
    def strides(cache: Tensor) -> list[int]:
        is_page_whole = cache[0].is_contiguous()
        return [cache[0].numel() if is_page_whole else cache.stride(0), *cache.stride()[1:]]

    return _with_strides(x, strides)


@_mutant
def appends_to_a_copy(x: AttentionArguments) -> Any:
    """contiguous() copies only a cache that is a view."""
    return torch_attention(*x._replace(k=x.k.contiguous(), v=x.v.contiguous()))


@_mutant
def appends_past_the_page(x: AttentionArguments) -> Any:
    """Its store has no mask, so it also clears the place after the last new key."""
    results = torch_attention(*x)
    if x.k_new is not None and x.block_table is not None and x.cache_seqlens is not None:
        page, place = divmod(int((x.cache_seqlens + x.cu_seqlens_q.diff())[-1]), x.k.shape[1])
        if place:
            x.k[x.block_table[-1, page], place].view(torch.uint8).zero_()
    return results


@_mutant
def advances_the_lengths(x: AttentionArguments) -> Any:
    results = torch_attention(*x)
    if x.k_new is not None and x.cache_seqlens is not None:
        x.cache_seqlens.add_(x.cu_seqlens_q.diff())
    return results
