"""Attention under a block mask."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsecheck.impls.adapter.adapters import Adapter
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.calls import Function
from sparsecheck.impls.presets.parameters import Parameters, preset
from sparsecheck.recipes.domain import Domain


class MaskedArguments(NamedTuple):
    """In SeerAttention's order. Our functions return out [query tokens, Hq, Dv] and their LSE."""

    q: Tensor  # [query tokens, Hq, D]
    k: Tensor  # [key tokens, Hkv, D]
    v: Tensor  # [key tokens, Hkv, Dv]
    cu_seqlens_k: Tensor
    cu_seqlens_q: Tensor
    max_seqlen: int
    scale: float
    block_mask: Tensor  # [batch, heads, query tokens or blocks, key blocks]
    block_size: int
    causal: bool = True


def call_masked(function: Function, case: CaseView, *, repeats_kv: bool = False) -> Any:
    """`repeats_kv` gives each query head its own K, V and mask."""
    t = case.tensors("thd")
    assert t.block_mask is not None
    k, v, mask = t.k, t.v, t.block_mask
    if repeats_kv:
        k, v, mask = (x.repeat_interleave(case.heads // x.shape[1], dim=1) for x in (k, v, mask))
    return function(
        *(t.q, k, v, t.cu_seqlens_k, t.cu_seqlens, max(case.q_len, case.k_len)),
        *(case.scale, mask, case.block_size),
        **case.knobs | ({} if case.causal else {"causal": False}),
    )


def like_masked(
    domain: Domain, function: Function, knobs: Sequence[str] = (), *, repeats_kv: bool = False
) -> Adapter:
    parameters = Parameters(function)
    parameters.require_in_order(MaskedArguments._fields[:-1], knobs)

    def call(case: CaseView) -> Any:
        if not case.causal:
            parameters.require_named("causal")
        return call_masked(function, case, repeats_kv=repeats_kv)

    return preset(call, domain)


CALLS = dict.fromkeys(("mask1d", "mask2d"), call_masked)
PRESETS = {
    "mask1d": functools.partial(like_masked, Domain(op="mask1d")),
    "mask1d-simulate": functools.partial(like_masked, Domain(op="mask1d"), repeats_kv=True),
    "mask2d": functools.partial(like_masked, Domain(op="mask2d", queries="same,fewer")),
}
