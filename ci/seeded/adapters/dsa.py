"""Public `dsa` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

from unittest.mock import patch

import torch
from calling import deepseek_example
from indexer import reference_logits, tilelang_logits, vllm_logits
from layouts import causal_ranges, token_places, unpacked
from sparse_mla import attend_with_fla, attend_with_sglang
from topk import best_by_aiter, best_by_chunks, best_by_streaming
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# vLLM's kernel has 512 value channels, whole tiles of 16 slots, and a bf16 result.
VLLM = Domain(
    op="dsa",
    dtype="bf16",
    value_dim=512,
    rope_dim=64,
    group=(4, 16),
    top_k=(3, 17),
    index_heads=16,
    index_dim=64,
    length="1..40",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(VLLM, backward=False, conventions=Conventions(out_of_range="any"))
def vllm(case: CaseView) -> dict[str, Tensor]:
    """SGLang's quantiser, TileLang's indexer, SGLang's top-k and vLLM's sparse MLA."""
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface as attend

    t = case.tensors("thd")
    q_fp8, q_scales = act_quant(t.index_q, case.index_dim)
    k_fp8, k_scales = act_quant(t.index_k, case.index_dim)
    q_scales, k_scales = q_scales[..., 0], k_scales[..., 0]

    starts, ends = causal_ranges(case)
    weights = t.index_weights * q_scales
    logits = tilelang_logits(q_fp8, k_fp8[:, 0], k_scales[:, 0], weights, starts, ends)
    keys = best_by_chunks(logits, starts, ends, case.top_k)

    slots = pad(keys, (0, -case.top_k % 16), value=-1)[:, None]
    out, _, lse = attend(t.q, t.k, slots, case.scale, case.value_dim, case.rope_dim)
    return {
        "q_scales": q_scales,
        "q_fp8": q_fp8,
        "k_scales": k_scales,
        "k_fp8": k_fp8,
        "logits": logits[:, None],
        "indices": torch.where(keys < 0, keys, keys - starts[:, None])[:, None],
        "out": out,
        "lse": lse,
    }


FLA = Domain(
    op="dsa",
    value_dim=64,
    rope_dim=32,
    group="1..8",
    top_k=(1, 3, 17),
    index_heads=(4, 16),
    index_dim=(32, 64),
    length="1..150",
    sequences="1..3",
)


@sparsecheck.adapter(FLA, backward=False)
def fla(case: CaseView) -> dict[str, Tensor]:
    """In torch: the quantiser and logits of TileLang's example, then fla's top-k and attention."""
    from fla.ops.dsa.naive import naive_dsa_indexer

    t, cast = case.tensors("thd"), deepseek_example("utils").per_custom_dims_cast_to_fp8
    assert t.cu_seqlens is not None
    q_fp8, q_scales = cast(t.index_q, (0, 1), False)
    k_fp8, k_scales = cast(t.index_k, (0, 1), False)
    q_scales, k_scales = q_scales.reshape(q_fp8.shape[:2]), k_scales.reshape(k_fp8.shape[:2])

    starts, ends = causal_ranges(case)
    weights = t.index_weights * q_scales
    logits = reference_logits(q_fp8, k_fp8[:, 0], k_scales[:, 0], weights, starts, ends)
    # It forms the same logits once more, and keeps them to itself.
    scored = q_fp8[None], (k_fp8[:, 0].float() * k_scales)[None], weights[None]
    keys = naive_dsa_indexer(*scored, case.top_k, 1.0, "relu", t.cu_seqlens)
    out = attend_with_fla(t.q[None], t.k[None], keys, case, cu_seqlens=t.cu_seqlens)
    return {
        "q_scales": q_scales,
        "q_fp8": q_fp8,
        "k_scales": k_scales,
        "k_fp8": k_fp8,
        "logits": logits[:, None],
        "indices": keys[0, :, None],
        "out": out[0],
    }


SGLANG = Domain(
    op="dsa",
    value_dim=64,
    rope_dim=32,
    group="1..8",
    top_k=(3, 4),
    index_heads=(4, 8),
    index_dim=256,
    queries="one",  # each is a program in every stage
    length="1..64",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(SGLANG, backward=False, conventions=Conventions(out_of_range="any"))
def sglang(case: CaseView) -> dict[str, Tensor]:
    """DeepGEMM's quantiser in torch, vLLM's indexer, and SGLang's top-k and sparse MLA."""
    from vllm.third_party.deep_gemm.utils.math import per_token_cast_to_fp8

    t = case.tensors("thd")
    results: dict[str, Tensor] = {}
    for name, x in ("q", t.index_q), ("k", t.index_k):
        fp8, scales = per_token_cast_to_fp8(x.flatten(0, 1), False, case.index_dim)
        results |= {f"{name}_fp8": fp8.view(x.shape), f"{name}_scales": scales.view(x.shape[:2])}

    starts, ends = causal_ranges(case)
    index_k = results["k_fp8"][:, 0], results["k_scales"][:, 0]
    logits = vllm_logits(results["q_fp8"], *index_k, t.index_weights * results["q_scales"], ends)
    keys = best_by_streaming(logits, starts, ends, case.top_k)
    return results | {
        "logits": logits[:, None],
        "indices": torch.where(keys < 0, keys, keys - starts[:, None])[:, None],
        "out": attend_with_sglang(t.q, t.k, keys, case),
    }


# The attention takes whole tiles of 64 slots.
LMDEPLOY = Domain(
    op="dsa",
    dtype="bf16",
    scale="default",
    value_dim=64,
    rope_dim=32,
    group=16,
    top_k=(3, 17),
    index_heads=16,
    index_dim=(32, 64),
    queries="one",  # each is a program in every stage
    empty_sequences=False,
    length="1..70",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(LMDEPLOY, backward=False, conventions=Conventions(out_of_range="any"))
def lmdeploy(case: CaseView) -> dict[str, Tensor]:
    """A quantiser from TileLang's examples, LMDeploy's indexer and MLA, and AITER's top-k."""
    from examples.cast.example_triton_cast_to_fp8 import per_token_group_quant_fp8 as quantise
    from lmdeploy.pytorch.kernels.cuda import ds_index
    from lmdeploy.pytorch.kernels.cuda.tilelang_sparse_mla import sparse_mla_fwd
    from lmdeploy.pytorch.kernels.cuda.utils import get_device_props

    t, page = case.tensors("thd"), 16
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    results: dict[str, Tensor] = {}
    for name, x in ("q", t.index_q), ("k", t.index_k):
        fp8, scales = quantise(x.flatten(0, 1), case.index_dim, 1e-4, torch.float8_e4m3fn)
        results |= {f"{name}_fp8": fp8.view(x.shape), f"{name}_scales": scales.view(x.shape[:2])}

    lengths, pages = t.cu_seqlens_k.diff(), -(-case.k_len // page)
    k_fp8, k_scales = (
        unpacked(x[:, 0], t.cu_seqlens_k, pages * page).view(-1, page, *x.shape[2:])
        for x in (results["k_fp8"].view(torch.uint8), results["k_scales"])
    )
    # The indexer launches enough programs to fill a GPU, so it is told of a tiny one.
    with patch.dict(get_device_props(t.q.device.index), multi_processor_count=1):
        own, ends = ds_index.fp8_index(
            *(results["q_fp8"], t.index_weights * results["q_scales"]),
            *(k_fp8.view(torch.float8_e4m3fn), k_scales, t.cu_seqlens, lengths),
            torch.arange(len(k_fp8)).to(lengths).view(-1, pages),
            *(case.q_len, case.k_len),
            causal=True,
            return_row_k_seqlens=True,
        )
    ids = best_by_aiter(own, torch.zeros_like(ends), ends, case.top_k)

    starts = causal_ranges(case)[0][:, None]
    keys = pad(torch.where(ids < 0, ids, ids + starts), (0, -case.top_k % 64), value=-1)
    sizes = case.heads, case.value_dim, case.rope_dim, keys.shape[1]
    q, latent = (x[None].bfloat16() for x in (t.q, t.k))  # also under the float32 fallback
    out, _ = sparse_mla_fwd(*sizes, sm_scale=case.scale)(q, latent, keys[None, :, None])
    logits = own[:, None, token_places(t.cu_seqlens_k)[1]]
    return results | {"logits": logits, "indices": ids[:, None], "out": out[0].to(t.q.dtype)}
