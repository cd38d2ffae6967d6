"""NSA's selected attention."""

from collections.abc import Sequence
from typing import Any

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView, cu_seqlens_argument
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain

_NSA_KEYWORDS = ("q", "k", "v", "block_indices", "block_size", "scale")


def call_nsa(function: Function, case: CaseView) -> Any:
    t = case.tensors("bthd")
    return function(
        *(t.q, t.k, t.v, t.block_indices),
        block_size=case.block_size,
        scale=case.scale,
        block_counts=t.block_counts,
        cu_seqlens=cu_seqlens_argument(t),
        causal=case.causal,
    )


def like_nsa(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    optional = [name for name in ("block_counts", "cu_seqlens") if name in parameters.names]
    expected = (
        f"the keywords {', '.join(_NSA_KEYWORDS)}, and optionally block_counts and cu_seqlens"
    )
    parameters.require(0, [*_NSA_KEYWORDS, *optional, *knobs], expected)

    def call(case: CaseView) -> Any:
        t = case.tensors("bthd")
        arguments = {"block_counts": t.block_counts, "cu_seqlens": cu_seqlens_argument(t)}
        extras: dict[str, Any] = {name: a for name, a in arguments.items() if a is not None}
        extras |= case.knobs
        if not case.causal:
            extras["causal"] = False
        parameters.require_named(*extras)
        inputs = t.q, t.k, t.v, t.block_indices, case.block_size, case.scale
        return function(**dict(zip(_NSA_KEYWORDS, inputs, strict=True)), **extras)

    counts = parameters.ways("block_counts", "none", "tensor")
    layout = parameters.ways("cu_seqlens", "batched", "packed")
    return preset(call, Domain(counts=counts, layout=layout))


CALLS = {"nsa": call_nsa}
PRESETS = {"nsa": like_nsa}
