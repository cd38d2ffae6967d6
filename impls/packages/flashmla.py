"""FlashMLA on Hopper, as vLLM builds it."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.adapter.view import CaseView, Tensors
from sparsecheck.impls.packages.preset import Function, package_preset
from sparsecheck.impls.packages.vllm import VLLM
from sparsecheck.recipes.domain import Domain
from sparsecheck.spec.errors import InputError

_MODULE = "vllm.third_party.flashmla.flash_mla_interface"
_DECODING = "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata softmax_scale"
# V has 512 channels, and the kernels are compiled ahead of time.
_ALWAYS: dict[str, Any] = {"value_dim": 512, "static": "dtype"}
_SPARSE: dict[str, Any] = _ALWAYS | {
    "op": "sparse-mla",
    "dtype": "bf16",
    "causal": False,  # it knows only ids, and no positions
    "empty_sequences": False,  # nor any sequences
    "empty_rows": "all",
    "sinks": "all",
}


@package_preset(
    VLLM,
    f"{_MODULE}:flash_mla_with_kvcache",
    f"{_DECODING} causal",
    Domain(
        **_ALWAYS,
        op="mla-decode",
        rope_dim=64,
        group="1..128",
        kv_heads="1..8",
        queries="one,few",
        cache="paged",
        page_size=64,  # it takes no other
        splits=1,  # it chooses its own
        empty_sequences="all",
        dead_memory="all",
    ),
    empty_lse="inf",
)
def dense_decode(function: Function, case: CaseView) -> Any:
    """FlashMLA's decoding of one or a few tokens over all of a paged latent cache."""
    t = case.tensors("bthd")
    cache = {"k_cache": t.k, "block_table": t.block_table, "cache_seqlens": t.cache_seqlens}
    return _decode(function, case, q=t.q, **cache, causal=True)


@package_preset(
    VLLM,
    f"{_MODULE}:flash_mla_sparse_fwd",
    "q kv indices sm_scale d_v attn_sink topk_length",
    Domain(
        **_SPARSE,
        rope_dim="none,64",
        group="8,16,32,64,128",  # it takes no others
        width="128..2048:128",  # whole pairs of tiles
        layout="packed",
        queries="same,fewer,one,more",
        counts="none,tensor",
        pad="all",
    ),
    empty_lse="inf",
)
def sparse_prefill(function: Function, case: CaseView) -> Any:
    """FlashMLA's prefill over a list of keys for each token, with sinks."""
    t = case.tensors("thd")
    out, _, lse = function(
        q=t.q,
        kv=t.k,
        indices=_ids_among_all_keys(t),
        sm_scale=case.scale,
        d_v=case.value_dim,
        attn_sink=_sinks(t),
        topk_length=t.block_counts[:, 0] if isinstance(t.block_counts, Tensor) else None,
    )
    return out, _with_sinks(lse, t)


@package_preset(
    VLLM,
    f"{_MODULE}:flash_mla_with_kvcache",
    f"{_DECODING} is_fp8_kvcache indices attn_sink",
    Domain(
        **_SPARSE,
        rope_dim=64,
        fp8=128,
        group="64,128",  # it takes no others
        width="64..2048:64",  # whole tiles
        block_size="16,61,64,256",  # here, the size of a page
        queries="one,few",
    ),
    empty_lse="inf",
)
def sparse_decode(function: Function, case: CaseView) -> Any:
    """FlashMLA's decoding over a list of keys for each token, in DeepSeek V3.2's fp8 cache."""
    t = case.tensors("thd")
    tokens = torch.cat([x.view(torch.uint8) for x in (t.k, t.k_scale, t.k_rope)], dim=-1)
    whole_pages = pad(tokens, (0, 0, 0, 0, 0, -len(tokens) % case.block_size))
    out, lse = _decode(
        function,
        case,
        q=t.q.unflatten(0, (case.sequences, -1)),
        k_cache=whole_pages.unflatten(0, (-1, case.block_size)),
        block_table=None,
        cache_seqlens=None,
        is_fp8_kvcache=True,
        indices=_ids_among_all_keys(t).view(case.sequences, case.q_len, -1),
        attn_sink=_sinks(t),
    )
    return out.flatten(0, 1), _with_sinks(lse.flatten(0, 1), t)


def _decode(function: Function, case: CaseView, **arguments: Any) -> tuple[Tensor, Tensor]:
    """out: [sequences, Tq, Hq, Dv]; LSE: [sequences, Tq, Hq]."""
    beside = getattr(inspect.unwrap(function), "__globals__", {})
    if "get_mla_metadata" not in beside:
        raise InputError("the function's module has no get_mla_metadata; expected FlashMLA's")
    schedule, _ = beside["get_mla_metadata"]()
    out, lse = function(
        **arguments,
        head_dim_v=case.value_dim,
        tile_scheduler_metadata=schedule,
        softmax_scale=case.scale,
    )
    return out, lse.transpose(1, 2)


def _ids_among_all_keys(t: Tensors) -> Tensor:
    """[query tokens, 1, slots]. An id past its own sequence's end lies past the last one's."""
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    ids, bounds = t.block_indices, t.cu_seqlens_k
    starts, lengths = (
        x.repeat_interleave(t.cu_seqlens.diff())[:, None, None]
        for x in (bounds[:-1], bounds.diff())
    )
    moved = torch.where(ids < lengths, starts + ids, ids.clamp(min=len(t.k)))
    return torch.where(ids < 0, ids, moved).contiguous()


def _sinks(t: Tensors) -> Tensor | None:
    return None if t.sinks is None else t.sinks.float()


def _with_sinks(lse: Tensor, t: Tensors) -> Tensor:
    """lse: [query tokens, Hq]. FlashMLA's leaves the sinks out, and is +inf without keys."""
    if t.sinks is None:
        return lse
    return lse.masked_fill(lse.isposinf(), -torch.inf).logaddexp(t.sinks.float())
