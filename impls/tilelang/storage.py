"""Where each key lies in K and V, be they packed, a padded cache or pages."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.tilelang.ranges import locate_queries, locate_tokens


class Storage(NamedTuple):
    """Keys are counted over all sequences, as if packed. All but `starts` are [keys]."""

    starts: Tensor  # [sequences + 1]
    sequence: Tensor
    number: Tensor  # in its sequence
    place: Tensor  # the number, plus any left padding
    slot: Tensor  # on the axes of K before its heads, taken as one


def locate_keys(x: AttentionArguments) -> Storage:
    """With a cache, it waits for the GPU to count the keys. New keys are among them."""
    if x.cache_seqlens is None:
        assert x.cu_seqlens_k is not None
        sequence, number = locate_tokens(x.cu_seqlens_k, len(x.k))
        slot = torch.arange(len(x.k), device=x.k.device)
        return Storage(x.cu_seqlens_k, sequence, number, number, slot)
    lengths = x.cache_seqlens if x.k_new is None else x.cache_seqlens + x.cu_seqlens_q.diff()
    starts, page_size = pad(lengths.cumsum(0), (1, 0)), x.k.shape[1]
    sequence, number = locate_tokens(starts, int(starts[-1]))
    place = number + (page_size - lengths)[sequence] if x.left_padded else number
    # A padded cache is a paged one with a single page for each sequence.
    page = sequence if x.block_table is None else x.block_table[sequence, place // page_size].long()
    return Storage(starts, sequence, number, place, page * page_size + place % page_size)


def append_new_keys(x: AttentionArguments, storage: Storage) -> None:
    """Writes any k_new and v_new to the caller's cache: each query's own key."""
    if x.k_new is None or x.v_new is None:
        return
    sequence, position = locate_queries(x.cu_seqlens_q, storage.starts, len(x.q))
    slot, page_size = storage.slot[storage.starts[sequence] + position], x.k.shape[1]
    for cache, new in ((x.k, x.k_new), (x.v, x.v_new)):
        bits = torch.uint8 if cache.itemsize == 1 else cache.dtype  # CUDA cannot index float8
        cache.detach().view(bits)[slot // page_size, slot % page_size] = new.detach().view(bits)
