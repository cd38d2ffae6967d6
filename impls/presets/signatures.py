"""The signatures of our own functions, which all three implementations have."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.table import PRESETS, Preset
from sparsecheck.impls.presets.tuning import AS_TUNED, Choices
from sparsecheck.spec.features import FEATURES

Function = Callable[..., Any]
Arguments = TypeVar("Arguments")
# pool2d [batch, Hq, blocks, blocks], and for each sequence pool1d [Hq, t, ceil(t / B)] and the
# target [Hkv, t, ceil(t / B)]
Maps = tuple[Tensor, list[Tensor], list[Tensor]]


def takes(kind: Callable[..., Arguments]) -> Callable[[Callable[[Arguments], Any]], Function]:
    """Gives a function of one tuple the signature of that tuple's fields."""
    return lambda body: lambda *args, **kwargs: body(kind(*args, **kwargs))


def _pages(q: Tensor, block_table: Tensor | None) -> Tensor:
    """The block table. A padded cache has one page for each sequence."""
    if block_table is not None:
        return block_table
    return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]


def _untuned(arguments: Any) -> tuple[str, ...]:
    """The fields that a case fills."""
    return tuple(name for name in arguments._fields if name != "tuning")


class MaskedArguments(NamedTuple):
    """In SeerAttention's order. Our functions return out [query tokens, Hq, Dv] and their LSE."""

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
    tuning: Choices = AS_TUNED


class DecodeArguments(NamedTuple):
    """Our functions return out [batch, Hq, Dv] and LSE [batch, Hq]."""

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
    tuning: Choices = AS_TUNED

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
        return _pages(self.q, self.block_table)


class FullNsaArguments(NamedTuple):
    """Our functions return a dict of out and the stages that lead to it.

    k_cmp, v_cmp: [blocks of all sequences, Hkv, channels]; indices: [query tokens, Hkv, top_k];
    out, o_cmp, o_slc and, with a window, o_swa: [query tokens, Hq, Dv].
    """

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    g_cmp: Tensor  # [query tokens, Hq]
    g_slc: Tensor  # likewise
    g_swa: Tensor | None  # likewise; None without a window
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    block_size: int
    top_k: int
    window: int | None
    scale: float


class DenseArguments(NamedTuple):
    """Our functions return out [query tokens, Hq, Dv] and LSE [query tokens, Hq].

    The last query sits at the last key. A sink enters the denominator and the LSE, unscaled.
    """

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    scale: float
    causal: bool = True
    window: int | None = None  # a query at p sees key j only if j > p - window
    lookahead: int | None = None  # without `causal`, only if j <= p + lookahead
    sinks: Tensor | None = None  # [Hq]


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
    tuning: Choices = AS_TUNED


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
    tuning: Choices = AS_TUNED

    @property
    def pages(self) -> Tensor:
        return _pages(self.q, self.block_table)


class VerticalSlashArguments(NamedTuple):
    """Our functions return out [batch, T, Hq, Dv] and LSE [batch, T, Hq].

    Each list holds distinct numbers below T in any order, and 0 is among the diagonals.
    """

    q: Tensor  # [batch, T, Hq, D]
    k: Tensor  # [batch, T, Hkv, D]
    v: Tensor  # [batch, T, Hkv, Dv]
    columns: Tensor  # [batch, Hq, columns]: keys
    diagonals: Tensor  # [batch, Hq, diagonals]: how far a key lies behind its query
    block_size: int
    scale: float


class IndexerArguments(NamedTuple):
    """Our functions return float32 logits [queries, keys], which are -inf outside a row's range."""

    q: Tensor  # [queries, heads, D], float8_e4m3fn
    k: Tensor  # [keys, D], float8_e4m3fn
    k_scale: Tensor  # [keys], float32
    weights: Tensor  # [queries, heads], float32
    starts: Tensor  # [queries]: the first key of each range
    ends: Tensor  # [queries]: past its last; the start itself if it is empty


class TopkArguments(NamedTuple):
    """Our functions return int32 columns [rows, top_k], with -1 where a range has no more."""

    scores: Tensor  # [rows, columns]
    starts: Tensor  # [rows]: the first column of each range
    ends: Tensor  # [rows]: past its last; the start itself if it is empty
    top_k: int


class DsaArguments(NamedTuple):
    """Our functions return a dict of every stage.

    q_scales: [query tokens, index heads]; k_scales: [key tokens, 1]; q_fp8, k_fp8: as their inputs;
    logits: [query tokens, 1, key tokens]; indices: [query tokens, 1, top_k], which count from their
    sequence's first key; out and LSE as in sparse MLA.
    """

    q: Tensor  # [query tokens, Hq, D]
    kv: Tensor  # [key tokens, 1, D]
    index_q: Tensor  # [query tokens, index heads, index channels]
    index_k: Tensor  # [key tokens, 1, index channels]
    index_weights: Tensor  # [query tokens, index heads], float32
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    value_dim: int
    top_k: int
    scale: float


OURS = {
    preset.op: preset
    for preset in (
        Preset(
            "nsa",
            "bthd",
            ("q", "k", "v", "block_indices"),
            ("block_size", "scale", "block_counts", "cu_seqlens", "causal"),
        ),
        Preset("mask1d", "thd", _untuned(MaskedArguments)),
        Preset("mask2d", "thd", _untuned(MaskedArguments)),
        Preset("decode", "thd", _untuned(DecodeArguments)),
        PRESETS["pooling"],
        Preset("nsa-full", "thd", FullNsaArguments._fields),
        Preset("dense", "thd", DenseArguments._fields, passes=("window", "lookahead", "sinks")),
        Preset("sparse-mla", "thd", _untuned(SparseMlaArguments)),
        Preset("mla-decode", "thd", _untuned(MlaDecodeArguments)),
        Preset("vertical-slash", "bthd", VerticalSlashArguments._fields),
        PRESETS["indexer"],
        PRESETS["topk"],
        Preset(
            "attention",
            "thd",
            AttentionArguments._fields,
            meanings={"block_size": "grain"},
            passes=tuple(FEATURES),
        ),
        PRESETS["merge"],
        PRESETS["dsa"],
    )
}
