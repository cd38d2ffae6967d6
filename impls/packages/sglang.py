"""SGLang's Triton kernels, whose caches are lists of slots with one token in each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView, Tensors
from sparsecheck.impls.packages.csr import offsets, row_slices, tree_masks
from sparsecheck.impls.packages.preset import Call, Function, Package, PackagePreset, package_preset
from sparsecheck.recipes.domain import Domain

SGLANG = Package("sglang", ("1.0.1",))
_KERNELS = "sglang.kernels.ops.attention"
_POOL: dict[str, Any] = {
    "cache": "paged",
    "page_size": "1,16",
    "strided": False,  # its docstring asks for contiguous tensors
    "empty_sequences": False,  # a request has a token, and so has padding
}
_SERVED: dict[str, Any] = _POOL | {
    "op": "attention",
    "layout": "packed",
    "head_dim": "16,64,80,128,192,256",  # 192 has a path of its own
    "softcap": "none,30",
    "sinks": "all",
}
_SPLITS = "1,3,8,40"  # past 32, one program may take several


def _slots(t: Tensors) -> Tensor:
    """[sequences, capacity]: where each key lies in the flattened pages."""
    assert t.block_table is not None
    size = t.k.shape[1]
    return (t.block_table[..., None].long() * size + torch.arange(size).to(t.q.device)).flatten(1)


def _extending(**keys: Any) -> Callable[[Call], PackagePreset]:
    features: dict[str, Any] = {
        "queries": "same,fewer,one,few,mixed",
        "causal": "true,false",
        "window": "none,2,32,100",  # it is passed less one, and 0 means none
        "lookahead": "window",
        "tree": "all",
        "static": "dtype,head_dim,value_dim,causal,page_size,window,softcap,sinks,tree",
    }
    return package_preset(
        SGLANG,
        f"{_KERNELS}.extend_attention:extend_attention_fwd",
        "q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices "
        "custom_mask is_causal mask_indptr max_len_extend k_scale v_scale sm_scale logit_cap "
        "sliding_window_size window_kv_offsets sinks lse_extend page_size",
        Domain(**_SERVED | features | keys),
    )


def _extend(function: Function, case: CaseView, **more: Any) -> tuple[Tensor, Tensor]:
    t = case.tensors("thd")
    assert t.cu_seqlens is not None
    assert t.cache_seqlens is not None
    q_lens, slots = t.cu_seqlens.diff(), _slots(t)
    prefixes = t.cache_seqlens - q_lens
    k, v, own = t.k.flatten(0, 1), t.v.flatten(0, 1), row_slices(slots, prefixes, t.cache_seqlens)
    k_scale, v_scale = (1.0 if scale is None else scale.item() for scale in (t.k_scale, t.v_scale))
    out = t.q.new_empty(len(t.q), case.heads, case.value_dim)
    lse = t.q.new_empty(len(t.q), case.heads, dtype=torch.float32)
    function(
        q_extend=t.q,
        k_extend=(k[own].float() * k_scale).to(t.q.dtype),
        v_extend=(v[own].float() * v_scale).to(t.q.dtype),
        o_extend=out,
        k_buffer=k,
        v_buffer=v,
        qo_indptr=t.cu_seqlens,
        kv_indptr=offsets(prefixes),
        kv_indices=row_slices(slots, 0, prefixes),
        is_causal=case.causal,
        max_len_extend=case.q_len,
        k_scale=k_scale,
        v_scale=v_scale,
        sm_scale=case.scale,
        logit_cap=float(case.softcap or 0),
        sliding_window_size=case.window - 1 if case.window else -1,
        sinks=t.sinks,
        lse_extend=lse,
        page_size=t.k.shape[1],
        custom_mask=tree_masks(t, case.causal) if case.tree else None,
        mask_indptr=offsets(q_lens * t.cache_seqlens).long() if case.tree else None,
        window_kv_offsets=torch.zeros_like(prefixes),  # no list is trimmed to the window
        **more,
    )
    return out, lse


@_extending()
def extend_attention(function: Function, case: CaseView) -> tuple[Tensor, Tensor]:
    """Prefill: the prefix comes from the cache, and the new keys as arguments."""
    return _extend(function, case)


# Without `bf16_dot`, which is for bf16, it approximates: q and the weights are cast to fp8.
@_extending(dtype="bf16", fp8="unscaled,tensor")
def extend_attention_fp8(function: Function, case: CaseView) -> tuple[Tensor, Tensor]:
    """Prefill over an fp8 cache, with `bf16_dot`."""
    return _extend(function, case, bf16_dot=True)


def _decoding(domain: Domain) -> Callable[[Call], PackagePreset]:
    return package_preset(
        SGLANG,
        f"{_KERNELS}.decode_attention:decode_attention_fwd",
        "q k_buffer v_buffer o kv_indptr kv_indices attn_logits attn_lse num_kv_splits "
        "max_kv_splits sm_scale k_scale v_scale logit_cap sinks page_size lse_out",
        domain,
    )


def _decode(function: Function, case: CaseView, **more: Any) -> Tensor | tuple[Tensor, Tensor]:
    t = case.tensors("thd")
    assert t.cache_seqlens is not None
    rows = case.sequences, case.heads
    out, lse = t.q.new_empty(*rows, case.value_dim), t.q.new_empty(rows, dtype=torch.float32)
    function(
        q=t.q,
        k_buffer=t.k.flatten(0, 1),
        v_buffer=t.v.flatten(0, 1),
        o=out,
        kv_indptr=offsets(t.cache_seqlens),
        kv_indices=row_slices(_slots(t), 0, t.cache_seqlens),
        attn_logits=lse.new_empty(*rows, case.splits, case.value_dim),
        attn_lse=lse.new_empty(*rows, case.splits),
        num_kv_splits=torch.full_like(t.cache_seqlens, case.splits),
        max_kv_splits=case.splits,
        sm_scale=case.scale,
        k_scale=1.0,
        v_scale=1.0,
        logit_cap=float(case.softcap or 0),
        sinks=t.sinks,
        page_size=t.k.shape[1],
        lse_out=lse,
        **more,
    )
    return (out, lse) if t.sinks is None else out  # its LSE is that of the keys alone


# Its callers trim the lists to a window. An fp8 cache is left out, since q is then cast to fp8.
_DECODED: dict[str, Any] = _SERVED | {
    "queries": "one",
    "dead_memory": "all",  # it lists no key that the query does not see
    "splits": _SPLITS,
    "static": "dtype,head_dim,value_dim,group,kv_heads,page_size,softcap,sinks,splits",
}


@_decoding(Domain(**_DECODED, group="2..32"))
def decode_attention(function: Function, case: CaseView) -> Tensor | tuple[Tensor, Tensor]:
    """Decoding in splits, where several query heads share a KV head."""
    return _decode(function, case)


@_decoding(Domain(**_DECODED, group=1))
def decode_attention_mha(function: Function, case: CaseView) -> Tensor | tuple[Tensor, Tensor]:
    """Decoding with a group of 1, which has a kernel and a rounding of its own."""
    return _decode(function, case)


# DeepSeek's latent: with `has_mla`, the values must fill the tile that it makes of such keys.
@_decoding(
    Domain(
        **_POOL,
        op="mla-decode",
        value_dim=512,
        rope_dim=64,
        group="2..32,64,128",
        dead_memory="all",
        splits=_SPLITS,
        static="dtype,group,page_size,splits",
    )
)
def decode_attention_mla(function: Function, case: CaseView) -> Tensor | tuple[Tensor, Tensor]:
    """Decoding over a latent cache."""
    return _decode(function, case, has_mla=True)


@package_preset(
    SGLANG,
    f"{_KERNELS}.merge_state:merge_state_triton",
    "prefix_output prefix_lse suffix_output suffix_lse",
    Domain(op="merge", parts=2, dtype="fp16,bf16,float32", strided=False),  # it takes no strides
    empty_out="any",  # its callers have a query's own key in one part, and it promises no more
    empty_lse="any",
)
def merge_state(function: Function, case: CaseView) -> Any:
    """The merge of a prefix's result with a suffix's."""
    t = case.tensors("thd")
    outs, lses = (parts.movedim(2, 0).contiguous() for parts in (t.partial_out, t.partial_lse))
    return function(
        prefix_output=outs[0], prefix_lse=lses[0], suffix_output=outs[1], suffix_lse=lses[1]
    )
