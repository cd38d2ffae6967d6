"""FlashAttention 3, as vLLM builds it: with sinks, and without a backward or appending."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages import flash_attn_arguments as flash
from sparsecheck.impls.packages.preset import Call, Function, PackagePreset, package_preset
from sparsecheck.impls.packages.vllm import VLLM
from sparsecheck.recipes.domain import Domain

_VARLEN = f"{flash.RAGGED} cu_seqlens_k"
_PAGED = f"{flash.RAGGED} seqused_k block_table num_splits"
_PACKED = flash.UNCACHED | {"layout": "packed"}
_PAGES = {"page_size": "1,16,48,64,256", "splits": "1,2,3,4,7,32"}
_CACHE = flash.PAGED | _PAGES


def _preset(names: str, keys: flash.Keys) -> Callable[[Call], PackagePreset]:
    return package_preset(
        VLLM,
        flash.VLLM_FUNCTION,
        f"{names} return_softmax_lse fa_version",
        Domain(**keys, static="dtype"),  # it is compiled ahead of time
        empty_lse="any",  # -inf, but +inf if no sequence has a key
    )


def _attend(function: Function, case: CaseView, names: str, **own: Tensor) -> Any:
    arguments = flash.arguments(names, case) | own
    return flash.heads_last(*function(**arguments, return_softmax_lse=True, fa_version=3))


@_preset(_VARLEN, _PACKED)
def varlen(function: Function, case: CaseView) -> Any:
    """FlashAttention 3 over packed sequences, with windows and a soft cap."""
    return _attend(function, case, _VARLEN)


@_preset(_PAGED, _CACHE)
def paged(function: Function, case: CaseView) -> Any:
    """FlashAttention 3 over a paged cache, in splits."""
    return _attend(function, case, _PAGED)


@_preset(
    f"{_PAGED} s_aux",
    # It takes sinks only in bf16, and for at most 64 heads.
    _CACHE
    | {"sinks": "normal,zero,above,below", "dtype": "bf16", "kv_heads": "1..8", "group": "1..8"},
)
def sinks(function: Function, case: CaseView) -> Any:
    """FlashAttention 3 over a paged cache, with attention sinks."""
    return _attend(function, case, _PAGED, s_aux=case.tensors("thd").sinks.bfloat16())


# Above 64 channels, these are the only unequal sizes that it takes.
@_preset(_VARLEN, _PACKED | {"head_dim": "136..192:8", "value_dim": "104..128:8"})
def mla_prefill(function: Function, case: CaseView) -> Any:
    """FlashAttention 3 with fewer channels in V than in K, as MLA's prefill has."""
    return _attend(function, case, _VARLEN)


_LATENT = "softmax_scale causal cu_seqlens_q max_seqlen_q max_seqlen_k seqused_k block_table"


@_preset(
    f"q k v q_v {_LATENT} num_splits",
    # Beside `q_v`, V has at least 256 channels and K at most 64.
    {"op": "mla-decode", "value_dim": "256,512", "rope_dim": "32,64"}
    | {"cache": "paged", "queries": "one,few", **_PAGES},
)
def mla_decode(function: Function, case: CaseView) -> Any:
    """FlashAttention 3 over a paged latent cache, with the query's value channels as `q_v`."""
    t, parts = case.tensors("thd"), (case.value_dim, case.rope_dim)
    (q_v, q), (v, k) = t.q.split(parts, dim=-1), t.k.split(parts, dim=-1)
    return _attend(function, case, f"{_LATENT} num_splits", q=q, k=k, v=v, q_v=q_v)
