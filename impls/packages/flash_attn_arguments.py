"""What the generations of FlashAttention share: their parameters' names, and their masks."""

from typing import Any

from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.table import Preset
from sparsecheck.impls.presets.vocabulary import value_of
from sparsecheck.recipes.operator_domains import LOOKAHEADS, WINDOWS

Keys = dict[str, Any]

# vLLM's wheel holds forward-only builds of FlashAttention 2 and 3, behind one function.
VLLM_FUNCTION = "vllm.vllm_flash_attn:flash_attn_varlen_func"

PLAIN = "q k v softmax_scale causal window_size softcap"
RAGGED = f"{PLAIN} cu_seqlens_q max_seqlen_q max_seqlen_k"

_FEATURES: Keys = {
    "head_dim": "8..256:8",  # rows of whole 16 bytes
    "value_dim": "same",
    "causal": "true,false",
    "window": f"none,{WINDOWS}",
    "lookahead": f"none,{LOOKAHEADS}",
    "softcap": "none,2,30",
}
UNCACHED: Keys = _FEATURES | {"op": "dense", "queries": "same,fewer,one,more"}
PAGED: Keys = _FEATURES | {
    "op": "attention",
    "layout": "packed",
    "cache": "paged",
    "page_layout": "all",
    "queries": "same,fewer,one,few,mixed",  # the queries' own keys are in the cache
}


def arguments(names: str, case: CaseView, layout: str = "thd") -> dict[str, Any]:
    """The value of each of these parameters, which have spaces between them."""
    usage = Preset(
        case.op, layout, meanings={"seqused_k": "cache_seqlens"}, when_off={"softcap": 0.0}
    )
    return {name: value_of(name, usage, case) for name in names.split()}


def heads_last(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """lse: [..., Hq, tokens]."""
    return out, lse.transpose(-1, -2)
