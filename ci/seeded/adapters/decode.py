"""Public `decode` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from layouts import paged_slots
from torch import Tensor

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# A block is a page of 128 keys. The kernel reads no more slots than its sequence has blocks.
VLLM = Domain(
    op="decode",
    cache="paged",
    page_size=128,
    block_size=128,
    blocks_as="indices",
    holes=False,
    future_blocks=False,
    splits=1,
    head_dim=(24, 64),
    value_dim="same",
    group="1..20",
    kv_heads="1..3",
    width="1..7",
    length="1..900",
    sequences="1..3",
)


@sparsecheck.adapter(VLLM, backward=False, conventions=Conventions(empty_out="any"))
def vllm(case: CaseView) -> Tensor:
    """vLLM's decoding for MiniMax M3, which chooses its own splits."""
    from vllm.models.minimax_m3.common.ops.sparse_attn import minimax_m3_sparse_attn_decode

    t = case.tensors("thd")
    assert t.block_indices is not None
    cache, out = torch.cat([t.k, t.v], dim=3).transpose(1, 2), t.q.new_empty(t.q.shape)
    lists = t.block_indices.transpose(0, 1), t.block_table, t.cache_seqlens
    minimax_m3_sparse_attn_decode(t.q, cache, *lists, case.kv_heads, case.scale, out, 1)
    return out


SGLANG = Domain(
    op="decode",
    dtype="fp16",  # its wrapper refuses the float32 fallback
    cache="paged",
    page_size=(16, 64),
    block_size=(16, 32, 64),
    holes=False,
    splits=1,
    fp8="none,tensor",
    head_dim=(24, 64),
    value_dim="same",
    group="1..6",
    kv_heads="1..2",
    width="1..9",
    length="1..600",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(SGLANG, backward=False, conventions=Conventions(empty_out="any"))
def sglang(case: CaseView) -> Tensor:
    """SGLang's decoding for MiniMax's sparse attention, which chooses its own splits."""
    from sglang.kernels.ops.attention.minimax_sparse.decode import topk_sparse

    t = case.tensors("thd")
    assert t.block_indices is not None
    out: Tensor = topk_sparse.flash_decode_with_gqa_share_sparse(
        *(t.q, None, t.k.flatten(0, 1), t.v.flatten(0, 1), paged_slots(case), t.cache_seqlens),
        torch.arange(case.sequences, device=case.device),
        *(case.block_size, t.block_indices.transpose(0, 1), case.scale),
        page_size=t.k.shape[1],
        k_scale=None if t.k_scale is None else t.k_scale.item(),
        v_scale=None if t.v_scale is None else t.v_scale.item(),
    )
    return out
