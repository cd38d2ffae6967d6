"""How our functions take their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Arguments = TypeVar("Arguments")
# pool2d [batch, Hq, blocks, blocks], and for each sequence pool1d [Hq, t, ceil(t / B)] and the
# target [Hkv, t, ceil(t / B)]
Maps = tuple[Tensor, list[Tensor], list[Tensor]]


class MaskedArguments(NamedTuple):
    """In the order of SeerAttention's functions."""

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    cu_seqlens_k: Tensor
    cu_seqlens_q: Tensor
    max_seqlen: int
    scale: float
    block_mask: Tensor  # [batch, heads, query tokens or blocks, key blocks]
    block_size: int
    causal: bool = True


class DecodeArguments(NamedTuple):
    q: Tensor  # [batch, Hq, D]
    k_cache: Tensor  # [batch, capacity, Hkv, D], or [pages, page size, Hkv, D]
    v_cache: Tensor  # likewise, with Dv
    cache_seqlens: Tensor  # [batch]
    block_size: int
    scale: float
    block_indices: Tensor | None = None  # [batch, Hkv, slots]
    block_mask: Tensor | None = None  # [batch, Hkv, blocks], in place of the indices
    block_table: Tensor | None = None  # [batch, pages for each]
    left_padded: bool = False
    num_splits: int = 1

    @property
    def is_mask(self) -> bool:
        return self.block_mask is not None

    @property
    def selection(self) -> Tensor:
        given = self.block_indices if self.block_mask is None else self.block_mask
        if given is None:
            raise ValueError("there is no selection; expected block_indices or block_mask")
        return given

    @property
    def pages(self) -> Tensor:
        """The block table. A padded cache has one page for each sequence."""
        if self.block_table is not None:
            return self.block_table
        return torch.arange(len(self.q), dtype=torch.int32, device=self.q.device)[:, None]


def takes(kind: Callable[..., Arguments]) -> Callable[[Callable[[Arguments], Any]], Function]:
    """Gives a function of one tuple the signature of that tuple's fields."""
    return lambda body: lambda *args, **kwargs: body(kind(*args, **kwargs))


def takes_a_mask(body: Callable[[MaskedArguments], tuple[Tensor, Tensor]]) -> Function:
    """The function returns out [query tokens, Hq, Dv] and LSE [query tokens, Hq]."""
    return lambda *args, **kwargs: body(MaskedArguments(*args, **kwargs))


def takes_a_cache(body: Callable[[DecodeArguments], tuple[Tensor, Tensor]]) -> Function:
    """The function returns out [batch, Hq, Dv] and LSE [batch, Hq]."""
    return lambda *args, **kwargs: body(DecodeArguments(*args, **kwargs))
