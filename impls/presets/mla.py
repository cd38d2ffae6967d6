"""Attention over one latent tensor, whose first `value_dim` channels are also the values."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain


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


def call_sparse_mla(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    lengths = t.cu_seqlens, t.cu_seqlens_k
    return function(t.q, t.k, t.block_indices, *lengths, case.value_dim, case.scale, case.causal)


def call_mla_decode(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(
        *(t.q, t.k, t.cache_seqlens, case.value_dim, case.scale),
        *(t.block_table, case.cache == "left", case.splits),
    )


def call_like_sparse_mla(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("bthd")
    keywords = {"sm_scale": case.scale, "d_v": case.value_dim, **case.knobs}
    if t.cu_seqlens is not None:
        keywords["cu_seqlens"] = t.cu_seqlens
    return kernel(t.q, t.k, t.block_indices, **keywords, **{} if case.causal else {"causal": False})


def call_like_mla_decode(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    is_left = case.cache == "left"
    offered = {"block_table": t.block_table, "num_splits": case.splits, "left_padded": is_left}
    named = {name: offered[name] for name in inspect.signature(kernel).parameters.keys() & offered}
    sizes = {"sm_scale": case.scale, "d_v": case.value_dim}
    return kernel(t.q, t.k, t.cache_seqlens, **sizes, **named, **case.knobs)


def like_sparse_mla(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    optional = ["cu_seqlens"] * ("cu_seqlens" in parameters.names)
    expected = "(q, kv, indices), then the keywords sm_scale and d_v"
    parameters.require(3, ["sm_scale", "d_v", *optional, *knobs], expected)
    call = parameters.calling(
        call_like_sparse_mla, lambda case: {"causal": not case.causal, "cu_seqlens": case.packed}
    )
    layout = parameters.ways("cu_seqlens", "batched", "packed")
    return preset(call, Domain(op="sparse-mla", layout=layout))


def like_mla_decode(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    named = parameters.names.keys() & {"block_table", "num_splits", "left_padded"}
    expected = "(q, kv_cache, cache_seqlens), then the keywords sm_scale and d_v"
    parameters.require(3, ["sm_scale", "d_v", *named, *knobs], expected)
    call = parameters.calling(
        call_like_mla_decode,
        lambda case: {"block_table": case.cache == "paged", "left_padded": case.cache == "left"},
    )
    return preset(call, Domain(op="mla-decode", **parameters.cache_choices()))


CALLS = {"sparse-mla": call_sparse_mla, "mla-decode": call_mla_decode}
PRESETS = {"sparse-mla": like_sparse_mla, "mla-decode": like_mla_decode}
