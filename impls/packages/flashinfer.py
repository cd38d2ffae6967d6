"""FlashInfer's wrappers, which plan a call and then run it, and its Triton merges."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsecheck.impls.adapter.view import CaseView, Tensors
from sparsecheck.impls.packages.csr import offsets, row_slices, tree_masks
from sparsecheck.impls.packages.preset import Call, Function, Package, PackagePreset, package_preset
from sparsecheck.recipes.domain import Domain

FLASHINFER = Package("flashinfer-python", ("0.7.8",))
_WORKSPACE_BYTES = 2**30  # the advised 128 MB cannot hold the splits of a large group
# nvcc builds a module for each dtype and head size, with and without a window or a cap. That takes
# minutes, so the presets share few. `--domain` adds bf16, heads of 64 or 256, and `softcap`.
_BUILT: dict[str, Any] = {
    "dtype": "fp16",
    "head_dim": 128,
    "value_dim": "same",
    "strided": "false,interleaved",  # most kernels demand that K and V have equal strides
    "static": "dtype,head_dim,softcap",
}
_PAGED = _BUILT | {
    "op": "attention",
    "layout": "packed",
    "cache": "paged",
    "page_size": "1,5,16,256",
    "page_layout": "all",
    "empty_sequences": False,  # a last page holds at least one key
    "window": "none,1,33,200",
    "static": "dtype,head_dim,softcap,window,tree",
}
# Without causality, its window has no right edge.
_PREFILL = _PAGED | {"queries": "same,fewer,one,few,mixed", "causal": "true,false"}
_SPARSE = _BUILT | {
    "layout": "batched",
    "queries": "same,fewer,one,more",
    "causal": False,  # its causal mask counts only the selected keys
}


def _wrapper(name: str, parameters: str, /, **keys: Any) -> Callable[[Call], PackagePreset]:
    parameters = f"float_workspace_buffer {parameters}"
    return package_preset(FLASHINFER, f"flashinfer:{name}", parameters, Domain(**keys), lse_base=2)


def _create(wrapper: Function, case: CaseView, **options: Any) -> Any:
    workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)
    return wrapper(float_workspace_buffer=workspace, **options)


def _settings(case: CaseView) -> dict[str, Any]:
    """What every `plan` takes."""
    return {
        "num_qo_heads": case.heads,
        "num_kv_heads": case.kv_heads,
        "sm_scale": case.scale,
        "logits_soft_cap": float(case.softcap or 0),
        "q_data_type": case.dtype,
    }


def _pages(t: Tensors, case: CaseView, prefix: str = "") -> dict[str, Any]:
    """Each sequence's list of pages, and the part of them that a query sees."""
    assert t.block_table is not None
    assert t.cache_seqlens is not None
    size = t.k.shape[1]
    full = (t.cache_seqlens - 1) // size  # the pages before the last
    return {
        f"{prefix}indptr": offsets(full + 1),
        f"{prefix}indices": row_slices(t.block_table, 0, full + 1),
        f"{prefix}last_page_len": t.cache_seqlens - full * size,
        "page_size": size,
        "window_left": case.window - 1 if case.window else -1,
    }


def _cache(t: Tensors, case: CaseView) -> tuple[str, tuple[Tensor, Tensor]]:
    if case.page_layout == "nhd":
        return "NHD", (t.k, t.v)
    return "HND", (t.k.transpose(1, 2), t.v.transpose(1, 2))


def _prefill(function: Function, case: CaseView, backend: str, **mask: Tensor | None) -> Any:
    t = case.tensors("thd")
    kv_layout, cache = _cache(t, case)
    wrapper = _create(function, case, kv_layout=kv_layout, backend=backend)
    wrapper.plan(
        qo_indptr=t.cu_seqlens,
        head_dim_qk=case.head_dim,
        causal=case.causal,
        **mask,
        **_pages(t, case, "paged_kv_"),
        **_settings(case),
    )
    return wrapper.run(q=t.q, paged_kv_cache=cache, return_lse=True)


_PREFILLER = "BatchPrefillWithPagedKVCacheWrapper", "kv_layout backend"


@_wrapper(*_PREFILLER, **_PREFILL, tree="all")
def paged_prefill_fa2(function: Function, case: CaseView) -> Any:
    """Prefill over a paged cache, by the back end that takes short queries and custom masks."""
    mask = tree_masks(case.tensors("thd"), case.causal) if case.tree else None
    return _prefill(function, case, "fa2", custom_mask=mask)


@_wrapper(*_PREFILLER, **_PREFILL, tree=True)
def paged_prefill_packed_mask(function: Function, case: CaseView) -> Any:
    """Prefill under a custom mask that the caller has packed into bits."""
    mask = tree_masks(case.tensors("thd"), case.causal)
    bits = torch.from_numpy(np.packbits(mask.cpu().numpy(), bitorder="little"))
    return _prefill(function, case, "fa2", packed_custom_mask=bits.to(case.device))


@_wrapper(*_PREFILLER, **_PREFILL)
def paged_prefill_fa3(function: Function, case: CaseView) -> Any:
    """Prefill over a paged cache, by Hopper's back end."""
    return _prefill(function, case, "fa3")


def _decode(function: Function, case: CaseView, use_tensor_cores: bool) -> Any:
    t = case.tensors("thd")
    kv_layout, cache = _cache(t, case)
    wrapper = _create(function, case, kv_layout=kv_layout, use_tensor_cores=use_tensor_cores)
    wrapper.plan(head_dim=case.head_dim, **_pages(t, case), **_settings(case))
    return wrapper.run(q=t.q, paged_kv_cache=cache, return_lse=True)


_DECODER = "BatchDecodeWithPagedKVCacheWrapper", "kv_layout use_tensor_cores"


@_wrapper(*_DECODER, **_PAGED, queries="one", group="1,2,3,4,6,8,16")  # it is built for these
def paged_decode(function: Function, case: CaseView) -> Any:
    """Decoding over a paged cache."""
    return _decode(function, case, use_tensor_cores=False)


@_wrapper(*_DECODER, **_PAGED, queries="one")
def paged_decode_tensor_cores(function: Function, case: CaseView) -> Any:
    """Decoding over a paged cache, on tensor cores."""
    return _decode(function, case, use_tensor_cores=True)


# All heads share one pattern, of whole blocks. A group below 4 takes the decoder's module.
@_wrapper(
    "BlockSparseAttentionWrapper",
    "",
    **_SPARSE | {"static": "dtype,head_dim,softcap,group"},
    op="nsa",
    kv_heads=1,
    ragged=False,
)
def block_sparse(function: Function, case: CaseView) -> Any:
    """A list of key blocks for each token, as one sparse matrix over all sequences."""
    t = case.tensors("thd")
    ids = t.block_indices[:, 0]
    sequences = torch.arange(len(ids), dtype=torch.int32, device=case.device) // case.q_len
    columns = ids + sequences[:, None] * (case.k_len // case.block_size)
    wrapper = _create(function, case)
    wrapper.plan(
        indptr=offsets((ids >= 0).sum(1)),
        indices=columns[ids >= 0],
        M=len(t.q),
        N=len(t.k),
        R=1,
        C=case.block_size,
        head_dim=case.head_dim,
        o_data_type=case.dtype,
        **_settings(case),
    )
    return wrapper.run(q=t.q, k=t.k, v=t.v, return_lse=True)


# A group shares its mask, whereas the operator gives each query head its own.
@_wrapper("VariableBlockSparseAttentionWrapper", "", **_SPARSE, op="mask2d", group=1)
def variable_block_sparse(function: Function, case: CaseView) -> tuple[Tensor, Tensor]:
    """A mask of tiles for each head. It has no batch, so sequences are passed as more heads."""
    t = case.tensors("bhtd")
    assert t.block_mask is not None
    q, k, v, mask = (tensor.flatten(0, 1) for tensor in (t.q, t.k, t.v, t.block_mask))

    def sizes(length: int, block: int) -> Tensor:
        starts = torch.arange(0, length, block, dtype=torch.int32, device=case.device)
        return (length - starts).clamp(max=block).repeat(len(q), 1)

    wrapper = _create(function, case)
    wrapper.plan(
        block_mask_map=mask,
        block_row_sz=sizes(case.q_len, case.query_block),
        block_col_sz=sizes(case.k_len, case.block_size),
        head_dim=case.head_dim,
        **_settings(case) | {"num_qo_heads": len(q), "num_kv_heads": len(k)},
    )
    out, lse = wrapper.run(q=q, k=k, v=v, return_lse=True)
    return out.view(t.q.shape), lse.view(t.q.shape[:-1])


def _merging(name: str, parameters: str, **keys: Any) -> Callable[[Call], PackagePreset]:
    # They assert that their inputs are contiguous.
    domain = Domain(op="merge", strided=False, static="dtype,value_dim,group", **keys)
    source = f"flashinfer.triton.cascade:{name}"
    return package_preset(FLASHINFER, source, parameters, domain, lse_base=2)


@_merging("merge_state", "v_a s_a v_b s_b", parts=2)
def triton_merge_state(function: Function, case: CaseView) -> Any:
    """The merge of two parts."""
    t = case.tensors("thd")
    v, s = (parts.movedim(2, 0).contiguous() for parts in (t.partial_out, t.partial_lse))
    return function(v_a=v[0], s_a=s[0], v_b=v[1], s_b=s[1])


@_merging("merge_states", "v s")
def triton_merge_states(function: Function, case: CaseView) -> Any:
    """The merge of any number of parts."""
    t = case.tensors("thd")
    v, s = (parts.transpose(1, 2).contiguous() for parts in (t.partial_out, t.partial_lse))
    return function(v=v, s=s)
