"""DeepSeek V3.2's fp8 scoring of keys."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain


class IndexerArguments(NamedTuple):
    """Our functions return float32 logits [queries, keys], which are -inf outside a row's range."""

    q: Tensor  # [queries, heads, D], float8_e4m3fn
    k: Tensor  # [keys, D], float8_e4m3fn
    k_scale: Tensor  # [keys], float32
    weights: Tensor  # [queries, heads], float32
    starts: Tensor  # [queries]: the first key of each range
    ends: Tensor  # [queries]: past its last; the start itself if it is empty


def call_like_indexer(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return kernel(t.q, t.k[:, 0], t.k_scale, t.weights, t.starts, t.ends, **case.knobs)


def like_indexer(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    Parameters(function).require_in_order(IndexerArguments._fields, knobs)
    return preset(functools.partial(call_like_indexer, function), Domain(op="indexer"))


CALLS = {"indexer": call_like_indexer}
PRESETS = {"indexer": like_indexer}
