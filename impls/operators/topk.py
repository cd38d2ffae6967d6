"""The best columns in each row's range."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.adapters import Adapter
from sparsecheck.impls.calls import Function
from sparsecheck.impls.presets import Parameters, preset
from sparsecheck.impls.returns import read_named
from sparsecheck.impls.view import CaseView
from sparsecheck.spec.case import Case
from sparsecheck.spec.domain import Domain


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


def read_choice(returned: Any, view: CaseView, case: Case) -> dict[str, Tensor]:
    """Right launches may break ties differently, but the scores that they choose are the same."""
    indices = read_named(returned, view, case, pair=(None, "indices"))["indices"]
    scores = view.tensors(view.layout).scores[:, None].float()
    columns = indices.to(scores.device).long()
    padded = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)
    chosen = padded.gather(2, columns.where((columns >= 0) & (columns < case.keys), case.keys))
    return {"indices": indices, "top_scores": chosen.sort(descending=True).values}


CALLS = {"topk": call_like_topk}
PRESETS = {"topk": like_topk}
READERS = {"topk": read_choice}
