"""Each sequence's q, k and v in float32, from wherever and in whatever format they lie."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments

Index = tuple[Tensor, ...]


class Sequence(NamedTuple):
    number: int
    rows: slice  # of the packed queries
    q: Tensor  # [Tq, Hq, D]
    k: Tensor  # [Tk, Hkv, D]
    v: Tensor  # [Tk, Hkv, Dv]
    positions: Tensor  # [Tq, 1, 1]
    keys: Tensor  # [Tk], their numbers
    places: Tensor  # [Tk], from which blocks count


def sequences_of(x: AttentionArguments) -> list[Sequence]:
    """It writes any new keys to the cache. An empty batch gives one empty sequence."""
    q_bounds = x.cu_seqlens_q.tolist()
    sequences = []
    for number, bounds in enumerate([*itertools.pairwise(q_bounds)] or [(0, 0)]):
        rows = slice(*bounds)
        q = x.q[rows].float()
        places, at = _find_keys(x, number, len(q))
        if x.k_new is not None and x.v_new is not None:
            last = tuple(index[len(places) - len(q) :] for index in at)
            for cache, new in ((x.k, x.k_new), (x.v, x.v_new)):
                _bits(cache)[last] = _bits(new)[rows]
        k = _widened(x.k, x.k_scale, x.scale_group, at)
        v = k[..., : x.v.shape[-1]] if x.is_latent else _widened(x.v, x.v_scale, x.scale_group, at)
        if x.k_rope is not None:
            k = torch.cat([k, x.k_rope[at].float()], dim=2)

        stride, queries = x.key_stride or 1, torch.arange(len(q), device=q.device)[:, None, None]
        offset = stride * len(k) - len(q) if x.query_offset is None else x.query_offset
        positions, keys = (
            (offset + queries + 1) // stride - 1,
            torch.arange(len(k), device=q.device),
        )
        sequences.append(Sequence(number, rows, q, k, v, positions, keys, places))
    return sequences


def _find_keys(x: AttentionArguments, number: int, queries: int) -> tuple[Tensor, Index]:
    """Their places [Tk], and their index on the leading axes of k."""
    if x.cache_seqlens is None:
        assert x.cu_seqlens_k is not None
        start, stop = [*x.cu_seqlens_k[number:][:2].tolist(), 0][:2]
        places = torch.arange(stop - start, device=x.q.device)
        return places, (start + places,)
    length, size = int(x.cache_seqlens[number]) + queries * (x.k_new is not None), x.k.shape[1]
    places = torch.arange(length, device=x.q.device) + (size - length) * x.left_padded
    if x.block_table is None:
        return places, (torch.full_like(places, number), places)
    return places, (x.block_table[number, places // size].long(), places % size)


def _bits(tensor: Tensor) -> Tensor:
    """Not every device can index float8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _widened(stored: Tensor, scales: Tensor | None, group: int | None, at: Index) -> Tensor:
    values = (_bits(stored)[at].view(stored.dtype) if stored.itemsize == 1 else stored[at]).float()
    if scales is None:
        return values
    if scales.ndim == 1:
        return values * scales[:, None]
    channels = values.shape[2]
    return values * scales[at].repeat_interleave(group or channels, dim=2)[..., :channels]
