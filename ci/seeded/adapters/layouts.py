"""A case's tensors in the layouts that several public kernels take."""

import torch
from torch import Tensor

from sparsecheck import CaseView


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def listed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's true columns, then its others, and how many are true."""
    return mask.int().argsort(dim=-1, descending=True, stable=True), mask.sum(dim=-1).int()


def token_places(cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequences = torch.repeat_interleave(cu_seqlens.diff().long())
    return sequences, torch.arange(len(sequences)).to(sequences) - cu_seqlens[sequences]


def causal_ranges(case: CaseView) -> tuple[Tensor, Tensor]:
    """The keys that each packed query sees under a causal mask."""
    t = case.tensors("thd")
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    sequences, _ = token_places(t.cu_seqlens)
    shifts = (t.cu_seqlens_k - t.cu_seqlens)[sequences + 1]
    return t.cu_seqlens_k[sequences], shifts + torch.arange(1, len(t.q) + 1).to(shifts)


def packed_slots(case: CaseView) -> Tensor:
    """The packed keys as a cache: where each of a sequence's lies."""
    offsets = case.tensors("thd").cu_seqlens_k
    assert offsets is not None
    return offsets[:-1, None] + torch.arange(case.k_len).to(offsets)


def paged_slots(case: CaseView) -> Tensor:
    """Where each of a sequence's keys lies, once the pages are joined."""
    t = case.tensors("thd")
    assert t.block_table is not None
    size = t.k.shape[1]
    return (t.block_table[..., None] * size + torch.arange(size).to(t.block_table)).flatten(1)


def unpacked(x: Tensor, cu_seqlens: Tensor, capacity: int) -> Tensor:
    """One row for each sequence, with zeros after its end."""
    rows = x.new_zeros(len(cu_seqlens) - 1, capacity, *x.shape[1:])
    rows[token_places(cu_seqlens)] = x
    return rows
