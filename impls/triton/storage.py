"""Where K and V lie. The general kernels see every layout as [pages, page size, Hkv, channels].

A padded cache has one page for each sequence. Packed keys have a page that starts at every token,
and a sequence takes the one at its first key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.triton.operands import integers
from sparsecheck.impls.triton.ranges import Sequences


class Pages(NamedTuple):
    table: Tensor  # [sequences, pages for each], int32
    size: int
    capacity: int  # places for each sequence
    paddings: Tensor  # [sequences], int32: the place of each one's first key


class Layout(NamedTuple):
    """Of K or of V. Strides are int64 [3]: between pages, places in a page, and heads."""

    strides: Tensor
    scales: Tensor  # float32, read only with fp8
    scale_strides: Tensor
    scale_group: Tensor  # [1], int32: the channels that share a scale


def find_pages(x: AttentionArguments, sequences: Sequences) -> Pages:
    lengths, size = sequences.k_starts.diff(), x.k.shape[-3]
    if x.cache_seqlens is None:
        table = sequences.k_starts[:-1, None]
    elif x.block_table is None:
        table = torch.arange(len(lengths), device=lengths.device)[:, None]
    else:
        table = x.block_table
    capacity = table.shape[1] * size
    paddings = capacity - lengths if x.left_padded else torch.zeros_like(lengths)
    return Pages(integers(table), size, capacity, paddings)


def append_to_cache(x: AttentionArguments, sequences: Sequences) -> None:
    """Each query's new key and value go to its own position."""
    pages, places = find_pages(x, sequences), sequences.positions
    at = pages.table[sequences.of_query, places // pages.size], places % pages.size
    for cache, new in ((x.k, x.k_new), (x.v, x.v_new)):
        if new is not None:
            fp8_as_bytes(cache)[at] = fp8_as_bytes(new)


def layout_of(stored: Tensor, scales: Tensor | None, scale_group: int | None) -> Layout:
    """stored: K or V; scales: [1], [Hkv], or shaped as `stored` but for the last axis."""
    scales = dense(stored.new_ones(1, dtype=torch.float32) if scales is None else scales)
    if scales.ndim == 1:
        scales = scales[:, None].expand(*stored.shape[:-1], 1)
    channels = scale_group if scale_group and scales.shape[-1] > 1 else stored.shape[-1]
    return Layout(
        strides=_strides(stored),
        scales=scales,
        scale_strides=_strides(scales),
        scale_group=numbers_like(stored, [channels], torch.int32),
    )


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    """Not every device can index float8, and Triton's interpreter reads its NaN as 480."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


def numbers_like(other: Tensor, numbers: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On the other's device. A blocking copy would wait for every kernel launched before it."""
    return torch.tensor(numbers, dtype=dtype).to(other.device, non_blocking=True)


def _strides(tensor: Tensor) -> Tensor:
    """A packed tensor's first axis serves for both pages and places."""
    return numbers_like(tensor, [tensor.stride(axis) for axis in (0, -3, -2)], torch.int64)
