"""Public `attention` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

from unittest.mock import patch

import torch
from layouts import power_of_two
from torch import Tensor

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

VLLM = Domain(
    op="attention",
    layout="packed",
    cache="paged",
    page_size=(16, 48),
    head_dim=(32, 48),
    value_dim=(24, 32),
    queries="same,fewer,one,few,mixed",
    empty_sequences=False,  # a query without keys is only padding
    window="none,7,100",
    softcap="none,30",
    sinks="all",
    alibi="none,heads",
    splits=(1, 4),
    group="1..4",
    kv_heads="1..2",
    length="1..150",
    sequences="1..3",
)


@sparsecheck.adapter(VLLM, backward=False, conventions=Conventions(alibi_zero="first-query"))
def vllm(case: CaseView) -> Tensor:
    """vLLM's paged attention for values of another width than the keys."""
    from vllm.v1.attention.ops.triton_unified_attention_diffkv import unified_attention_diffkv

    t = case.tensors("thd")
    out = t.q.new_empty(len(t.q), case.heads, case.value_dim)
    parts = t.q.new_empty(len(t.q), case.heads, case.splits, dtype=torch.float32)
    unified_attention_diffkv(
        *(t.q, t.k, t.v, out, t.cu_seqlens, t.cache_seqlens, case.scale),
        causal=True,
        window_size=(case.window - 1, 0) if case.window else (-1, -1),
        block_table=t.block_table,
        softcap=case.softcap or 0,
        max_seqlen_q=case.q_len,
        alibi_slopes=t.alibi_slopes,
        sinks=t.sinks,
        seq_threshold_3D=case.sequences if case.splits > 1 else None,
        num_par_softmax_segments=case.splits,
        softmax_segm_output=parts.new_empty(*parts.shape, power_of_two(case.value_dim)),
        softmax_segm_max=parts,
        softmax_segm_expsum=torch.empty_like(parts),
    )
    return out


LMDEPLOY_PREFILL = Domain(
    op="attention",
    layout="packed",
    queries="same,fewer,one",
    causal=(True, False),
    window="none,7,100",
    softcap="none,30",
    sinks="all",
    head_dim=(32, 48),
    value_dim=(24, 32),
    group="1..3",
    kv_heads="1..2",
    length="1..300",
    sequences="1..3",
)


@sparsecheck.adapter(LMDEPLOY_PREFILL, backward=False)
def lmdeploy_prefill(case: CaseView) -> Tensor:
    """LMDeploy's prefill."""
    from lmdeploy.pytorch.kernels.cuda.flashattention import flash_attn_varlen_func

    t = case.tensors("thd")
    out: Tensor = flash_attn_varlen_func(
        *(t.q, t.k, t.v, t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len, case.scale),
        causal=case.causal,
        window_size=case.window and case.window - 1,
        softcap=case.softcap,
        sinks=t.sinks,
        kv_layout="shd",
    )
    return out


LMDEPLOY_PAGED = Domain(
    op="attention",
    layout="packed",
    cache="paged",
    page_size=(16, 32),
    queries="one",
    empty_sequences=False,  # a request has a token
    splits=(4, 8),
    window="none,7,100",
    softcap="none,30",
    alibi="none,heads",
    head_dim=(32, 48),
    value_dim=(24, 32),
    group="1..17",
    kv_heads="1..2",
    length="1..300",
    sequences="1..2",
)


@sparsecheck.adapter(LMDEPLOY_PAGED, backward=False)
def lmdeploy_paged(case: CaseView) -> Tensor:
    """LMDeploy's paged decoding. It would choose up to 128 splits, to fill a GPU."""
    from lmdeploy.pytorch.kernels.cuda import pagedattention

    t = case.tensors("thd")
    with patch.object(pagedattention, "_get_split_k", return_value=case.splits):
        out: Tensor = pagedattention.flash_attn_with_kvcache(
            *(t.q, t.k, t.v, t.cache_seqlens, t.block_table),
            softmax_scale=case.scale,
            window_size=case.window and case.window - 1,
            softcap=case.softcap,
            alibi_slopes=t.alibi_slopes,
        )
    return out
