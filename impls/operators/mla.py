"""Attention over one latent tensor, whose first `value_dim` channels are also the values."""

from typing import NamedTuple

from torch import Tensor


class SparseMlaArguments(NamedTuple):
    """Our functions return out [query tokens, Hq, value_dim] and LSE [query tokens, Hq].

    An index counts from its sequence's first key. One that names no visible key is padding.
    """

    q: Tensor  # [query tokens, Hq, D]
    kv: Tensor  # [key tokens, Hkv, D]
    indices: Tensor  # [query tokens, Hkv, slots]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    value_dim: int
    scale: float
    causal: bool = True


class MlaDecodeArguments(NamedTuple):
    """Our functions return out [batch, Hq, value_dim] and LSE [batch, Hq]."""

    q: Tensor  # [batch, Hq, D]
    kv_cache: Tensor  # [batch, capacity, Hkv, D], or [pages, page size, Hkv, D]
    cache_seqlens: Tensor  # [batch]
    value_dim: int
    scale: float
    block_table: Tensor | None = None  # [batch, pages for each]
    left_padded: bool = False
    num_splits: int = 1
