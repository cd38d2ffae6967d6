"""Public `mla-decode` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

from typing import Any

import torch
from layouts import paged_slots
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Domain

# At 288 channels, as at 576, the kernel has a tile of its own for RoPE.
SGLANG = Domain(
    op="mla-decode",
    value_dim=256,
    rope_dim=32,
    group="1..4",
    queries="one,few",
    cache="paged",
    page_size="1,16",
    splits=1,
    length="1..400",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> tuple[Tensor, Tensor]:
    """SGLang's one-stage kernel for deterministic inference, which reads every key from a cache."""
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd_unified

    t = case.tensors("bthd")
    assert t.block_table is not None
    assert t.cache_seqlens is not None
    size, latent = t.k.shape[1], t.k.flatten(0, 1)
    keys = torch.arange(t.block_table.shape[1] * size, device=case.device)
    slots = t.block_table[:, keys // size] * size + keys % size
    out = t.q.new_empty(*t.q.shape[:3], case.value_dim)
    lse = t.q.new_empty(t.q.shape[:3], dtype=torch.float32)
    extend_attention_fwd_unified(
        q=t.q.flatten(0, 1),
        o=out.flatten(0, 1),
        k_buffer=latent,
        v_buffer=latent[..., : case.value_dim],
        k_scale=1.0,
        v_scale=1.0,
        qo_indptr=torch.arange(case.sequences + 1).to(t.cache_seqlens) * case.q_len,
        kv_indptr=pad(t.cache_seqlens.cumsum(0), (1, 0)).int(),
        kv_indices=slots[keys < t.cache_seqlens[:, None]],
        prefix_lens=t.cache_seqlens - case.q_len,
        max_len_extend=case.q_len,
        sm_scale=case.scale,
        page_size=size,
        lse=lse.flatten(0, 1),
    )
    return out, lse


_VLLM: dict[str, Any] = {
    "op": "mla-decode",
    "value_dim": 64,
    "rope_dim": (16, 32),
    "cache": "paged",
    "page_size": (1, 16),
    "splits": (1, 3, 4),
    "empty_sequences": False,  # a request has a token
    "length": "1..300",
    "sequences": "1..3",
    "strided": False,
}


@sparsecheck.adapter(Domain(**_VLLM, group="2..20", window="none,7,100"), backward=False)
def vllm(case: CaseView) -> tuple[Tensor, Tensor]:
    """vLLM's decoding over a latent cache. A group of 1 has a kernel that rounds q * k."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    t, rows = case.tensors("thd"), (case.sequences, case.heads)
    out, lse = t.q.new_empty(*rows, case.value_dim), t.q.new_empty(rows, dtype=torch.float32)
    decode_attention_fwd(
        *(t.q, t.k, t.k[..., : case.value_dim], out, lse, t.block_table, t.cache_seqlens),
        attn_logits=lse.new_empty(*rows, case.splits, case.value_dim + 1),
        num_kv_splits=case.splits,
        sm_scale=case.scale,
        page_size=t.k.shape[1],
        is_mla=True,
        sliding_window=case.window,
    )
    return out, lse


@sparsecheck.adapter(Domain(**_VLLM, group="1..20", queries="one,few"), backward=False)
def vllm_verify(case: CaseView) -> tuple[Tensor, Tensor]:
    """vLLM's kernel for verifying draft tokens over a latent cache."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd_verify

    t = case.tensors("bthd")
    q, out = t.q.flatten(0, 1), t.q.new_empty(*t.q.shape[:3], case.value_dim)
    lse = q.new_empty(t.q.shape[:3], dtype=torch.float32)
    decode_attention_fwd_verify(
        *(q, t.k, t.k[..., : case.value_dim], out.flatten(0, 1), lse.flatten(0, 1)),
        *(t.block_table, t.cache_seqlens, None, case.q_len),
        attn_logits=lse.new_empty(*q.shape[:2], case.splits, case.value_dim + 1),
        num_kv_splits=case.splits,
        sm_scale=case.scale,
        page_size=t.k.shape[1],
    )
    return out, lse


LIGHTLLM = Domain(
    op="mla-decode",
    value_dim=(32, 64),
    rope_dim=(16, 32),
    group="1..20",
    cache="paged",
    page_size=(1, 16),
    splits=(1, 2, 3),  # here the programs, which share four times as many parts
    length="1..300",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(LIGHTLLM, backward=False)
def lightllm(case: CaseView) -> Tensor:
    """LightLLM's three kernels. They are launched here, since its wrappers need a GPU."""
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding as planning
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding_stage1 as stage1
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding_stage2 as stage2

    t, programs, slots = case.tensors("thd"), case.splits, paged_slots(case)
    part_size, firsts = slots.new_empty(1).long(), slots.new_empty(case.sequences).long()
    planning._fwd_kernel_calcu_index_and_block_seq[(1,)](
        t.cache_seqlens, part_size, firsts, programs, case.sequences, BLOCK_N=16
    )
    widths = [case.value_dim, case.rope_dim]
    inputs = *t.q.split(widths, dim=2), *t.k.flatten(0, 1).split(widths, dim=2)
    lses = t.q.new_empty(case.heads, 4 * programs + case.sequences, dtype=torch.float32)
    parts = lses.new_empty(*lses.shape, case.value_dim)
    stage1._fwd_kernel_flash_decode_stage1_padding[(programs,)](
        *(*inputs, case.scale, slots, torch.arange(case.sequences).to(slots), t.cache_seqlens),
        *(parts, lses, *(stride for x in (slots, *inputs, parts, lses) for stride in x.stride())),
        *(part_size, programs, -(-case.heads // 16), case.heads, case.sequences),
        Q_HEAD_NUM=16,
        BLOCK_DMODEL=case.value_dim,
        BLOCK_ROPE_DMODEL=case.rope_dim,
        BLOCK_N=16,
        NUM_STAGES=2,
        NEED_HEAD_MASK=case.heads % 16 != 0,
        num_stages=1,
    )
    out = t.q.new_empty(case.sequences, case.heads, case.value_dim)
    stage2.flash_decode_stage2(
        *(part_size, firsts, parts, lses, t.cache_seqlens, out),
        stage2_num_warps=4,
        stage2_num_stages=2,
    )
    return out


TILELANG = Domain(
    op="mla-decode",
    dtype="fp16",
    scale="default",
    value_dim=128,
    rope_dim=64,
    group=(64, 128),
    cache="paged",
    page_size=(64, 128),
    splits=1,  # its split kernel rounds each LSE to fp16
    length="1..500",
    sequences="1..3",
    strided=False,
    static="group,page_size",
)


@sparsecheck.adapter(TILELANG, backward=False)
def tilelang(case: CaseView) -> Tensor:
    """TileLang's paged example. Its sizes are compiled in, so all is padded to the largest."""
    from examples.deepseek_mla.example_mla_decode_paged import mla_decode_tilelang

    t, batch, capacity = case.tensors("thd"), 3, 2048
    assert t.block_table is not None
    assert t.cache_seqlens is not None
    page, widths, spare = t.k.shape[1], [case.value_dim, case.rope_dim], batch - case.sequences
    kernel = mla_decode_tilelang(batch, case.heads, 1, capacity, *widths, 64, 64, 1, page)
    q, latent = pad(t.q, (0, 0, 0, 0, 0, spare)), t.k.flatten(0, 1)
    latent = pad(latent, (0, 0, 0, 0, 0, batch * capacity - len(latent)))
    table = pad(t.block_table, (0, capacity // page - t.block_table.shape[1], 0, spare))
    out: Tensor = kernel(
        *(part.contiguous() for x in (q, latent) for part in x.split(widths, dim=2)),
        *(table, pad(t.cache_seqlens, (0, spare), value=1)),
        *(q.new_empty(batch, case.heads, 1), q.new_empty(batch, case.heads, 1, case.value_dim)),
    )
    return out[: case.sequences]
