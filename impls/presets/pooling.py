"""The attention map, pooled by blocks."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain

_POOLING_ARGUMENTS = ("q", "k", "cu_seqlens", "max_seqlen", "scale", "block_size")


# pool2d [batch, Hq, blocks, blocks], and for each sequence pool1d [Hq, t, ceil(t / B)] and the
# target [Hkv, t, ceil(t / B)]
Maps = tuple[Tensor, list[Tensor], list[Tensor]]


def call_pooling(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(t.q, t.k, t.cu_seqlens, case.k_len, case.scale, case.block_size, **case.knobs)


def like_pooling(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    Parameters(function).require_in_order(_POOLING_ARGUMENTS, knobs)
    return preset(functools.partial(call_pooling, function), Domain(op="pooling"))


CALLS = {"pooling": call_pooling}
PRESETS = {"pooling": like_pooling}
