"""The best columns in each row's range."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain


class TopkArguments(NamedTuple):
    """Our functions return int32 columns [rows, top_k], with -1 where a range has no more."""

    scores: Tensor  # [rows, columns]
    starts: Tensor  # [rows]: the first column of each range
    ends: Tensor  # [rows]: past its last; the start itself if it is empty
    top_k: int


def call_like_topk(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return kernel(t.scores, t.starts, t.ends, case.top_k, **case.knobs)


def like_topk(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    Parameters(function).require_in_order(TopkArguments._fields, knobs)
    return preset(functools.partial(call_like_topk, function), Domain(op="topk"))


CALLS = {"topk": call_like_topk}
PRESETS = {"topk": like_topk}
