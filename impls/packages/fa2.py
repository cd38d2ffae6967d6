"""FlashAttention 2, as vLLM builds it: without a backward, dropout or appending."""

from typing import Any

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages import flash_attn_arguments as flash
from sparsecheck.impls.packages.preset import Function, package_preset
from sparsecheck.impls.packages.vllm import VLLM
from sparsecheck.recipes.domain import Domain

_VARLEN = f"{flash.RAGGED} alibi_slopes cu_seqlens_k"
_PAGED = f"{flash.RAGGED} alibi_slopes seqused_k block_table"
_OWN: flash.Keys = {"alibi": "all", "static": "dtype"}  # it is compiled ahead of time
_CONVENTIONS: flash.Keys = {"empty_lse": "inf", "alibi_zero": "first-key"}


def _attend(function: Function, case: CaseView, names: str) -> Any:
    out, lse = function(**flash.arguments(names, case), return_softmax_lse=True, fa_version=2)
    # With a causal window, ALiBi's zero depends on whether the window covers the longest sequence.
    return out if case.alibi and case.causal and case.window else flash.heads_last(out, lse)


@package_preset(
    VLLM,
    flash.VLLM_FUNCTION,
    f"{_VARLEN} return_softmax_lse fa_version",
    Domain(**flash.UNCACHED, **_OWN, layout="packed"),
    **_CONVENTIONS,
)
def varlen(function: Function, case: CaseView) -> Any:
    """FlashAttention 2 over packed sequences, with windows, a soft cap and ALiBi."""
    return _attend(function, case, _VARLEN)


@package_preset(
    VLLM,
    flash.VLLM_FUNCTION,
    f"{_PAGED} return_softmax_lse fa_version",
    Domain(**flash.PAGED, **_OWN, page_size="16..256:16"),  # it takes only multiples of 16
    **_CONVENTIONS,
)
def paged(function: Function, case: CaseView) -> Any:
    """FlashAttention 2 over a paged cache. It chooses its own splits."""
    return _attend(function, case, _PAGED)
