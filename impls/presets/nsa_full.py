"""All of NSA: compression, selection, the window and the gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.operator_domains import WINDOWS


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


_KEYWORDS = "q", "k", "v", "g_cmp", "g_slc", "block_counts", "block_size", "scale"


def call_full_nsa(function: Function, case: CaseView) -> Any:
    t = case.tensors("thd")
    return function(
        *(t.q, t.k, t.v, t.g_cmp, t.g_slc, t.g_swa, t.cu_seqlens, t.cu_seqlens_k),
        *(case.block_size, case.top_k, case.window, case.scale),
    )


def call_like_nsa_full(kernel: Function, case: CaseView) -> Any:
    t = case.tensors("bthd")
    keywords = {"q": t.q, "k": t.k, "v": t.v, "g_cmp": t.g_cmp, "g_slc": t.g_slc, **case.knobs}
    if case.window:
        keywords |= {"g_swa": t.g_swa, "window_size": case.window}
    if t.cu_seqlens is not None and t.cu_seqlens_k is not None:
        is_same = t.cu_seqlens.equal(t.cu_seqlens_k)
        keywords["cu_seqlens"] = t.cu_seqlens if is_same else (t.cu_seqlens, t.cu_seqlens_k)
    got = kernel(**keywords, block_counts=case.top_k, block_size=case.block_size, scale=case.scale)
    return {"out": got[0], "indices": got[1]} if isinstance(got, tuple | list) else got


def like_full_nsa(function: Function, knobs: Sequence[str] = ()) -> Adapter:
    parameters = Parameters(function)
    optional = parameters.names.keys() & {"g_swa", "window_size", "cu_seqlens"}
    expected = f"the keywords {', '.join(_KEYWORDS)}, and optionally g_swa, window_size, cu_seqlens"
    parameters.require(0, [*_KEYWORDS, *optional, *knobs], expected)
    call = parameters.calling(
        call_like_nsa_full, lambda case: {"window_size": case.window, "cu_seqlens": case.packed}
    )
    layout = parameters.ways("cu_seqlens", "batched", "packed")
    windows = ",".join(parameters.ways("window_size", "none", WINDOWS))
    return preset(call, Domain(op="nsa-full", layout=layout, window=windows))


CALLS = {"nsa-full": call_full_nsa}
PRESETS = {"nsa-full": like_full_nsa}
