"""Flash attention, with a window and sinks."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.extras import SINKS
from sparsecheck.recipes.operator_domains import LOOKAHEADS, WINDOWS
from sparsecheck.spec.errors import InputError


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


_SINK_NAMES = "sinks", "s_aux", "learnable_sink"
_ANY_LENGTHS = {"queries": "same,fewer,one,more", "causal": (True, False), "value_dim": "same"}


def call_dense(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(
        *(t.q, t.k, t.v, t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len, case.scale),
        *(case.causal, case.window, None if case.causal else case.lookahead, t.sinks),
    )


def call_like_flash_attn_func(kernel: Function, case: CaseView) -> Any:
    is_packed = "cu_seqlens_q" in inspect.signature(kernel).parameters
    t = case.tensors("thd" if is_packed else "bthd")
    lengths = (t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len) if is_packed else ()
    keywords = {"softmax_scale": case.scale, "causal": case.causal, **case.knobs}
    if case.window or case.lookahead:
        ahead = 0 if case.causal else case.lookahead or -1
        keywords["window_size"] = (case.window or 0) - 1, ahead
    if t.sinks is not None:
        names = {"sinks", "s_aux", "learnable_sink"} & inspect.signature(kernel).parameters.keys()
        keywords[min(names)] = t.sinks
    got = kernel(t.q, t.k, t.v, *lengths, **keywords)
    return (got[0], got[1].transpose(-1, -2)) if isinstance(got, tuple | list) else got


def call_like_sdpa(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("bhtd")
    grouping = {"enable_gqa": True} if case.group > 1 else {}
    return kernel(t.q, t.k, t.v, is_causal=case.causal, scale=case.scale, **grouping, **case.knobs)


def like_flash_attention(layout: str, function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters, positions = Parameters(function), ["q", "k", "v"]
    if layout == "packed":
        positions += "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    expected = f"({', '.join(positions)}), then the keywords softmax_scale and causal"
    parameters.require(len(positions), ["softmax_scale", "causal", *knobs], expected)
    if ("cu_seqlens_q" in parameters.names) != (layout == "packed"):
        raise parameters.mismatch(expected)
    sinks = next((name for name in _SINK_NAMES if name in parameters.names), _SINK_NAMES[0])
    choices: dict[str, Any] = {"layout": layout, **_ANY_LENGTHS}
    if "window_size" in parameters.names:
        choices |= {"window": f"none,{WINDOWS}", "lookahead": f"none,{LOOKAHEADS}"}
    if sinks in parameters.names:
        choices["sinks"] = "none", *SINKS
    call = parameters.calling(
        call_like_flash_attn_func,
        lambda case: {"window_size": case.window or case.lookahead, sinks: case.sinks},
    )
    # The releases of FlashAttention differ in the LSE of an empty row.
    return preset(call, Domain(op="dense", **choices), empty_lse="any")


def like_sdpa(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    choices: dict[str, Any] = dict(_ANY_LENGTHS)
    if not inspect.isbuiltin(function):  # PyTorch's own has no signature to read
        parameters = Parameters(function)
        expected = "(query, key, value), then the keywords is_causal and scale"
        parameters.require(3, ["is_causal", "scale", *knobs], expected)
        choices |= {} if "enable_gqa" in parameters.names else {"group": 1}

    def call(case: CaseView) -> Any:
        if case.window or case.lookahead or case.sinks:
            raise InputError("the domain has a window or sinks; expected none, as sdpa takes none")
        return call_like_sdpa(function, case)

    return preset(call, Domain(op="dense", **choices), alignment="top-left")


CALLS = {"dense": call_dense}
PRESETS = {
    "flash_attn_func": functools.partial(like_flash_attention, "batched"),
    "flash_attn_varlen_func": functools.partial(like_flash_attention, "packed"),
    "sdpa": like_sdpa,
}
