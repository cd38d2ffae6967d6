"""Block-sparse decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain

_DECODE_OPTIONS = (
    *("block_indices", "block_mask", "block_table", "left_padded", "num_splits"),
    *("scale", "sm_scale", "max_cache_seqlen", "max_selected_blocks"),
)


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


def decode_keywords(case: CaseView) -> dict[str, Any]:
    """The fields of `DecodeArguments` that follow q, k_cache and v_cache."""
    t = case.tensors("thd")
    return {
        "cache_seqlens": t.cache_seqlens,
        "block_size": case.block_size,
        "scale": case.scale,
        "block_indices": t.block_indices if t.block_mask is None else None,
        "block_mask": t.block_mask,
        "block_table": t.block_table,
        "left_padded": case.cache == "left",
        "num_splits": case.splits,
    }


def call_decode(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(t.q, t.k, t.v, **decode_keywords(case))


def like_decode(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    named = [name for name in _DECODE_OPTIONS if name in parameters.names]
    keywords = "cache_seqlens", "block_size", *named
    expected = "q and two caches, then cache_seqlens, block_size, and block_indices or block_mask"
    parameters.require(3, [*keywords, *knobs], expected)
    forms = [form for form in ("indices", "mask") if f"block_{form}" in named]
    if not forms:
        raise parameters.mismatch(expected)

    def call(case: CaseView) -> Any:
        t, given = case.tensors("thd"), decode_keywords(case)
        needed = ("block_indices", "block_mask", "block_table")
        parameters.require_named(*(name for name in needed if given[name] is not None))
        if case.cache == "left":
            parameters.require_named("left_padded")
        given |= {"sm_scale": case.scale, "max_selected_blocks": case.width}
        given["max_cache_seqlen"] = case.capacity
        return function(t.q, t.k, t.v, **{name: given[name] for name in keywords}, **case.knobs)

    choices = parameters.cache_choices()
    choices |= {} if "scale" in named or "sm_scale" in named else {"scale": "default"}
    return preset(call, Domain(op="decode", blocks_as=forms, **choices))


CALLS = {"decode": call_decode}
PRESETS = {"decode": like_decode}
