"""Faults of memory, timing and process, put round our dense torch kernel."""

import ctypes
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.builtin import adapt_ours
from sparsecheck.impls.torch import torch_nsa
from sparsecheck.properties.mutants.catalogue import CAPABILITIES

_LUCK = random.Random(0)


def _mutant(function: Callable[..., Any]) -> Adapter:
    return adapt_ours(function, CAPABILITIES)


@_mutant
def writes_past_output(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The last tile stores whole, although the sequence ends inside it."""
    right = torch_nsa(q, *args, **kwargs)[0].detach()
    out = torch.empty(right.shape, dtype=right.dtype, device=right.device)
    if q.shape[1] % 16:
        out.as_strided((out.numel() + 1,), (1,)).zero_()
    return out.copy_(right)


@_mutant
def scales_q_in_place(q: Tensor, *args: Any, scale: float, **kwargs: Any) -> Any:
    return torch_nsa(q.detach().mul_(2), *args, scale=scale / 2, **kwargs)[0].detach()


@_mutant
def last_token_unwritten(*args: Any, **kwargs: Any) -> Tensor:
    right = torch_nsa(*args, **kwargs)[0].detach()
    out = torch.empty_like(right)
    out[:, :-1] = right[:, :-1]
    return out


@_mutant
def scratch_uninitialised(*args: Any, **kwargs: Any) -> Tensor:
    """An empty row never clears its accumulator."""
    right, lse = (tensor.detach() for tensor in torch_nsa(*args, **kwargs))
    return torch.where(lse[..., None] > -torch.inf, right, torch.empty_like(right))


@_mutant
def ignores_strides(q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
    as_if_contiguous = k.detach().as_strided(k.shape, torch.ones(k.shape).stride())
    return torch_nsa(q, as_if_contiguous, *args, **kwargs)[0].detach()


@_mutant
def races(*args: Any, **kwargs: Any) -> Tensor:
    """In one launch of five, one token is stored before its last block is added."""
    out = torch_nsa(*args, **kwargs)[0].detach()
    if _LUCK.random() < 0.2:
        out[:, _LUCK.randrange(out.shape[1])] *= 0.5
    return out


@_mutant
def segfaults(q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, **kwargs: Any) -> Any:
    """A pad past the end is followed."""
    if block_indices.max() >= k.shape[1]:
        ctypes.string_at(0)
    return torch_nsa(q, k, v, block_indices, **kwargs)


@_mutant
def hangs(q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, **kwargs: Any) -> Any:
    """A pipeline waits for a second stage that a list of one slot never fills."""
    while (block_indices >= 0).sum(dim=-1).max() == 1:
        time.sleep(1)
    return torch_nsa(q, k, v, block_indices, **kwargs)
