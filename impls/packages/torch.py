"""PyTorch's own attention: each back end of SDPA, `varlen_attn` and FlexAttention."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.packages import flash_attn_arguments as flash
from sparsecheck.impls.packages import flex_call
from sparsecheck.impls.packages.preset import Call, Function, Package, PackagePreset, package_preset
from sparsecheck.recipes.catalogue import OUR_MODS
from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.operator_domains import LOOKAHEADS, WINDOWS
from sparsecheck.spec.errors import UnavailableError

TORCH = Package("torch", ("2.11.0", "2.13.0"))
_ANY_LENGTHS: dict[str, Any] = {"queries": "same,fewer,one,more", "causal": (True, False)}
_COMPILED_AHEAD: dict[str, Any] = {"value_dim": "same", "static": "dtype"}
_GENERAL: dict[str, Any] = {
    "dtype": "float16,bfloat16,float32",
    "value_dim": "same,16..256:8",
    "bias": "all",
}


def only_backend(backend: SDPBackend, case: CaseView) -> AbstractContextManager[None]:
    """Inside it, SDPA raises where it would have fallen back to another."""
    if backend not in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH) and case.device.type != "cuda":
        raise UnavailableError(f"{backend.name.partition('_')[0].lower()} needs a GPU")
    context: AbstractContextManager[None] = sdpa_kernel(backend)
    return context


def _sdpa(
    backward: Domain | bool = True, empty_out: str = "0", **keys: Any
) -> Callable[[Call], PackagePreset]:
    return package_preset(
        TORCH,
        "torch.nn.functional:scaled_dot_product_attention",
        "query key value attn_mask is_causal scale enable_gqa",
        Domain(op="dense", **_ANY_LENGTHS | _COMPILED_AHEAD | keys),
        backward=backward,
        alignment="top-left",
        empty_out=empty_out,
    )


def _through(backend: SDPBackend, function: Function, case: CaseView) -> Any:
    t = case.tensors("bhtd")
    mask, is_causal = t.bias, case.causal
    if mask is not None and is_causal:  # its docs forbid the two together
        is_later = torch.ones(mask.shape[2:], dtype=torch.bool, device=case.device).triu(1)
        mask, is_causal = mask.masked_fill(is_later, -torch.inf), False
    with only_backend(backend, case):
        return function(
            query=t.q,
            key=t.k,
            value=t.v,
            attn_mask=mask,
            is_causal=is_causal,
            scale=case.scale,
            enable_gqa=case.group > 1,
        )


@_sdpa(queries="same")  # on a GPU it declines a causal mask where Tq is not Tk
def sdpa_flash(function: Function, case: CaseView) -> Any:
    """SDPA's flash back end, where Tq = Tk. On a CPU it is another kernel."""
    return _through(SDPBackend.FLASH_ATTENTION, function, case)


@_sdpa(causal=False)
def sdpa_flash_cross(function: Function, case: CaseView) -> Any:
    """The same without a causal mask, for any Tq and Tk."""
    return _through(SDPBackend.FLASH_ATTENTION, function, case)


@_sdpa(**_GENERAL, group=1)  # it declines a group
def sdpa_efficient(function: Function, case: CaseView) -> Any:
    """SDPA's memory-efficient back end."""
    return _through(SDPBackend.EFFICIENT_ATTENTION, function, case)


# It declines a single key, a mask that needs a gradient, and on most GPUs a wider head.
@_sdpa(Domain(op="dense", bias="none"), "any", length="2..4224", head_dim="16..128:8", bias="all")
def sdpa_cudnn(function: Function, case: CaseView) -> Any:
    """SDPA's cuDNN back end."""
    return _through(SDPBackend.CUDNN_ATTENTION, function, case)


@_sdpa(**_GENERAL)
def sdpa_math(function: Function, case: CaseView) -> Any:
    """SDPA's fallback, which is plain torch code."""
    return _through(SDPBackend.MATH, function, case)


@package_preset(
    TORCH,
    "torch.nn.attention.varlen:varlen_attn",
    "query key value cu_seq_q cu_seq_k max_q max_k return_aux scale window_size",
    Domain(
        op="dense",
        layout="packed",
        **_ANY_LENGTHS | _COMPILED_AHEAD,
        group=1,  # 2.11 documents no other
        window=f"none,{WINDOWS}",
        lookahead=f"none,{LOOKAHEADS}",
    ),
    backward=True,
    empty_lse="any",  # it documents none
)
def varlen_attn(function: Function, case: CaseView) -> Any:
    """Packed sequences, with a window on either side."""
    t = case.tensors("thd")
    out, lse = function(
        query=t.q,
        key=t.k,
        value=t.v,
        cu_seq_q=t.cu_seqlens,
        cu_seq_k=t.cu_seqlens_k,
        max_q=case.q_len,
        max_k=case.k_len,
        return_aux=importlib.import_module("torch.nn.attention.varlen").AuxRequest(lse=True),
        **flash.arguments("scale window_size", case),
    )
    return out, lse.T  # heads come first, though its docstring has them last


@package_preset(
    TORCH,
    "torch.nn.attention.flex_attention:flex_attention",
    "query key value block_mask scale enable_gqa return_lse",
    Domain(
        op="attention",
        layout="packed",
        **_ANY_LENGTHS,
        mask_mod=OUR_MODS["mask_mod"],
        score_mod=OUR_MODS["score_mod"],
        head_dim="16..128:8",
        value_dim="same,16..128:8",
        window=f"none,{WINDOWS}",
        softcap="none,30",
        alibi="all",
        bias="all",
        blocks="none,tiles",
        grad_lse=(False, True),
        static="dtype,head_dim,value_dim,group,kv_heads,scale,mask_mod,score_mod",
    ),
    backward=torch.cuda.is_available(),  # it has none on the CPU
)
def flex_attention(function: Function, case: CaseView) -> Any:
    """FlexAttention under `torch.compile`, with all sequences in one row of whole tiles."""
    return flex_call.attend(inspect.unwrap(function), case)  # no check of ours is compiled
