"""vLLM's Triton kernels: unified attention over a paged cache, and the merge of two parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView, Tensors
from sparsecheck.impls.packages.preset import Call, Function, Package, PackagePreset, package_preset
from sparsecheck.impls.packages.vllm_mods import MASKS, root_alibi, slopes
from sparsecheck.recipes.domain import Domain

VLLM = Package("vllm", ("0.36.0",))
_QUANT_MODES = {None: 0, "tensor": 1, "token": 3}  # the values of its KVQuantMode
_SPLIT_QUERIES = 8  # a sequence with more is never split
_SERVED: dict[str, Any] = {
    "layout": "packed",
    "cache": "paged",
    "page_size": "16,48,256",  # its back end takes multiples of 16
    "page_layout": "all",
    "head_dim": "32..256:8",  # and heads from 32 on
    "value_dim": "same",
    "queries": "same,fewer,one,few,mixed",
    "empty_sequences": False,  # a query without keys is only padding, and is left unwritten
    "dead_memory": "all",  # its comments allow NaN in a page's tail, and behind the window
    "window": "none,1,7,32,100",
    "softcap": "none,30",
    "sinks": "all",
    "fp8": "none,tensor,token",
    "splits": "1,4,16",  # powers of two
    "static": "dtype,head_dim,group,kv_heads,causal,page_size,window,chunk,softcap,sinks,alibi,"
    "fp8,splits,mask_mod,score_mod",
}


def _unified(**keys: Any) -> Callable[[Call], PackagePreset]:
    return package_preset(
        VLLM,
        "vllm.v1.attention.ops.triton_unified_attention:unified_attention",
        "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal "
        "window_size block_table softcap q_descale k_descale v_descale",
        Domain(op="attention", **_SERVED | keys),
        alibi_zero="first-query",
    )


def _attend(function: Function, case: CaseView, **changes: Any) -> Tensor:
    t = case.tensors("thd")
    out = t.q.new_empty(t.q.shape)
    arguments = {
        "q": t.q,
        "k": t.k,
        "v": t.v,
        "out": out,
        "cu_seqlens_q": t.cu_seqlens,
        "max_seqlen_q": case.q_len,
        "seqused_k": t.cache_seqlens,
        "max_seqlen_k": case.k_len,
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": (case.window - 1, case.lookahead or 0) if case.window else (-1, -1),
        "block_table": t.block_table,
        "softcap": case.softcap or 0,
    }
    optional = {"alibi_slopes": t.alibi_slopes, "sinks": t.sinks}
    arguments |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    function(**arguments | _scales(t, case) | _scratch(t, case) | changes)
    return out


def _scales(t: Tensors, case: CaseView) -> dict[str, Any]:
    scales: dict[str, Any] = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    if case.fp8 == "tensor":
        scales |= {"k_descale": t.k_scale, "v_descale": t.v_scale}
    elif case.fp8 == "token":
        scales |= {"k_scale_cache": t.k_scale[..., 0], "v_scale_cache": t.v_scale[..., 0]}
    return scales | ({"kv_quant_mode": _QUANT_MODES[case.fp8]} if case.fp8 else {})


def _scratch(t: Tensors, case: CaseView) -> dict[str, Any]:
    """Where each split leaves its part, [tokens, Hq, splits, ...]."""
    if case.splits == 1:
        return {}
    rows = case.sequences * min(case.q_len, _SPLIT_QUERIES)
    parts, padded = (rows, case.heads, case.splits), 1 << (case.head_dim - 1).bit_length()
    return {
        "seq_threshold_3D": rows,
        "num_par_softmax_segments": case.splits,
        "softmax_segm_output": t.q.new_empty((*parts, padded), dtype=torch.float32),
        "softmax_segm_max": t.q.new_empty(parts, dtype=torch.float32),
        "softmax_segm_expsum": t.q.new_empty(parts, dtype=torch.float32),
    }


# Without causality, its window reaches as far ahead as behind.
@_unified(causal="true,false", lookahead="window")
def unified_attention(function: Function, case: CaseView) -> Tensor:
    """Prefill and decoding over a paged cache, causal or not."""
    return _attend(function, case)


# Its ALiBi is signed, so it is a penalty on distance only under a causal mask.
@_unified(alibi="none,heads")
def unified_attention_causal(function: Function, case: CaseView) -> Tensor:
    """Causal prefill and decoding, with ALiBi too."""
    return _attend(function, case)


# The size of a chunk is passed in the window's place, so keys just before a chunk are never stale.
@_unified(chunk="16,40,100", window="none", alibi="none,heads", dead_memory="plain,junk")
def unified_attention_chunked(function: Function, case: CaseView) -> Tensor:
    """Causal attention inside chunks."""
    return _attend(function, case, window_size=(case.chunk - 1, 0), chunk_lookback=0)


# One bias serves the whole batch.
@_unified(tree=True, sequences=1, queries="same,fewer,one,few")
def unified_attention_tree(function: Function, case: CaseView) -> Tensor:
    """A tree of draft tokens, passed as `qq_bias`."""
    is_ancestor = case.tensors("thd").tree_mask[0].bool()
    return _attend(function, case, qq_bias=torch.where(is_ancestor, 0.0, -torch.inf))


# Each mask has its own causality and window.
@_unified(
    mask_mod=tuple(MASKS),
    score_mod=("none", root_alibi),
    queries="same",
    causal=False,
    window="none",
    splits=1,  # only a few queries are split, and here they would have as few keys
)
def unified_attention_masks(function: Function, case: CaseView) -> Tensor:
    """Two-way ranges, a prompt beside a window, chunks that look back, and square-root ALiBi."""
    lengths = case.tensors("thd").cache_seqlens
    assert lengths is not None
    changes = MASKS[case.mask_mod](lengths)
    if case.score_mod:
        heads = torch.arange(case.heads, device=case.device)
        changes |= {"alibi_slopes": slopes(heads), "use_alibi_sqrt": True}
    return _attend(function, case, causal=True, **changes)


@package_preset(
    VLLM,
    "vllm.v1.attention.ops.triton_merge_attn_states:merge_attn_states",
    "output prefix_output prefix_lse suffix_output suffix_lse output_lse",
    # Heads may be padded, as they are here, but tokens may not.
    Domain(op="merge", parts=2, dtype="fp16,bf16,float32", strided=False),
)
def merge_attn_states(function: Function, case: CaseView) -> tuple[Tensor, Tensor]:
    """The merge of a prefix's result with a suffix's."""
    t = case.tensors("thd")
    (prefix, suffix), (prefix_lse, suffix_lse) = t.partial_out.unbind(2), t.partial_lse.unbind(2)
    out, lse = prefix.new_empty(prefix.shape), prefix_lse.new_empty(prefix_lse.shape)
    function(
        output=out,
        prefix_output=prefix,
        prefix_lse=prefix_lse.T,
        suffix_output=suffix,
        suffix_lse=suffix_lse.T,
        output_lse=lse.T,
    )
    return out, lse
