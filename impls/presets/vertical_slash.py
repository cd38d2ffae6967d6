"""MInference's pattern of columns and diagonals."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain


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


def call_vertical_slash(function: Function, case: CaseView) -> Any:
    t = case.tensors("bthd")
    return function(t.q, t.k, t.v, t.columns, t.diagonals, case.block_size, case.scale)


def call_like_vertical_slash(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("bhtd")
    size = case.block_size
    offered = {"block_size_M": size, "block_size_N": size, "sm_scale": case.scale}
    named = {name: offered[name] for name in inspect.signature(kernel).parameters.keys() & offered}
    return kernel(t.q, t.k, t.v, t.columns, t.diagonals, **named, **case.knobs)


def like_vertical_slash(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    named = parameters.names.keys() & {"block_size_M", "block_size_N", "sm_scale"}
    parameters.require(5, [*named, *knobs], "(query, key, value, v_idx, s_idx), by position")
    call = parameters.calling(
        call_like_vertical_slash,
        lambda case: {
            "block_size_M": case.block_size != 64,
            "sm_scale": not math.isclose(case.scale, case.head_dim**-0.5),
        },
    )
    scales = "default,positive" if "sm_scale" in named else "default"
    return preset(call, Domain(op="vertical-slash", group=1, value_dim="same", scale=scales))


CALLS = {"vertical-slash": call_vertical_slash}
PRESETS = {"vertical-slash": like_vertical_slash}
