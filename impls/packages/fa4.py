"""FlashAttention 4 on Hopper, where it has no splits, fp8 or MLA. Its mods are CuTe's own."""

from typing import Any

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages import flash_attn_arguments as flash
from sparsecheck.impls.packages.preset import Function, Package, package_preset
from sparsecheck.recipes.domain import Domain

FA4 = Package("flash-attn-4", ("4.0.0b43",))

_PLAIN = f"{flash.PLAIN} learnable_sink"
_VARLEN = f"{flash.RAGGED} learnable_sink cu_seqlens_k"
_CACHED = f"{flash.RAGGED} learnable_sink seqused_k page_table"
_STATIC = "dtype,head_dim,value_dim,group,causal,softcap"
_TRAINING: flash.Keys = flash.UNCACHED | {"sinks": "all", "grad_lse": "all", "static": _STATIC}
_DEEPSEEK: flash.Keys = _TRAINING | {"head_dim": 192, "value_dim": 128}
_SERVING: flash.Keys = flash.PAGED | {
    "cache": "right,paged",
    "page_size": "1,16,64,128,256",
    "head_dim": "16..256:16",  # with pages that are not its tiles, it takes no other
    "sinks": "all",
    "static": f"{_STATIC},cache",
}


def _attend(function: Function, case: CaseView, names: str, layout: str) -> Any:
    return flash.heads_last(*function(**flash.arguments(names, case, layout), return_lse=True))


@package_preset(
    FA4,
    "flash_attn.cute:flash_attn_func",
    f"{_PLAIN} return_lse",
    Domain(**_TRAINING),
    backward=True,
)
def batched(function: Function, case: CaseView) -> Any:
    """FlashAttention 4 and its backward, with windows, a soft cap and sinks."""
    return _attend(function, case, _PLAIN, "bthd")


@package_preset(
    FA4,
    "flash_attn.cute:flash_attn_varlen_func",
    f"{_VARLEN} return_lse",
    Domain(**_TRAINING, layout="packed"),
    backward=True,
)
def varlen(function: Function, case: CaseView) -> Any:
    """FlashAttention 4 and its backward over packed sequences."""
    return _attend(function, case, _VARLEN, "thd")


@package_preset(
    FA4,
    "flash_attn.cute:flash_attn_varlen_func",
    f"{_VARLEN} return_lse",
    Domain(**_DEEPSEEK, layout="packed"),
    backward=Domain(op="dense", group=1),  # with a group, it needs Dv = D
)
def mla_prefill(function: Function, case: CaseView) -> Any:
    """FlashAttention 4 and its backward with fewer channels in V than in K, as in DeepSeek."""
    return _attend(function, case, _VARLEN, "thd")


@package_preset(
    FA4,
    "flash_attn.cute:flash_attn_varlen_func",
    f"{_CACHED} return_lse",
    Domain(**_SERVING),
)
def cached(function: Function, case: CaseView) -> Any:
    """FlashAttention 4 over a padded or paged cache."""
    return _attend(function, case, _CACHED, "thd")
