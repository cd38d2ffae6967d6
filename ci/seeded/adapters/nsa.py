"""Public `nsa` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from layouts import packed_slots, token_places
from torch import Tensor

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# A block is a page of 128 keys, and each query is a program.
VLLM = Domain(
    op="nsa",
    layout="packed",
    block_size=128,
    queries="one,few",
    head_dim=(24, 32),
    value_dim="same",
    group="1..4",
    kv_heads="1..2",
    width="1..4",
    length="1..600",
    sequences="1..3",
)


@sparsecheck.adapter(VLLM, backward=False, conventions=Conventions(empty_out="any"))
def vllm(case: CaseView) -> Tensor:
    """vLLM's prefill for MiniMax M3. It takes no padding, so a spare page stands for that."""
    from vllm.models.minimax_m3.common.ops.sparse_attn import minimax_m3_sparse_attn

    t, pages = case.tensors("thd"), -(-case.k_len // 128) + 1
    assert t.block_indices is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    cache = t.k.new_zeros(case.sequences, pages * 128, case.kv_heads, 2 * case.head_dim)
    cache[token_places(t.cu_seqlens_k)] = torch.cat([t.k, t.v], dim=2)
    ids = t.block_indices.where(t.block_indices >= 0, pages).clamp(max=pages - 1).sort().values
    lengths, out = t.cu_seqlens_k.diff(), t.q.new_empty(t.q.shape)
    minimax_m3_sparse_attn(
        t.q,
        cache.view(-1, 128, *cache.shape[2:]).transpose(1, 2),
        ids.transpose(0, 1),
        torch.arange(case.sequences * pages).to(lengths).view(-1, pages),
        *(t.cu_seqlens, lengths, lengths - t.cu_seqlens.diff(), case.q_len),
        *(case.kv_heads, case.scale, out),
    )
    return out


SGLANG = Domain(
    op="nsa",
    layout="packed",
    dtype="fp16",  # its wrapper refuses the float32 fallback
    holes=False,
    future_blocks=False,  # a list that begins with one gives NaN
    empty_sequences=False,
    queries="one,few",  # each is a program
    block_size=(16, 32, 64),
    head_dim=(24, 32),
    value_dim=("same", 16),
    group="1..20",
    kv_heads="1..2",
    width="1..5",
    length="1..300",
    sequences="1..3",
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> Tensor:
    """SGLang's prefill for MiniMax's sparse attention."""
    from sglang.kernels.ops.attention.minimax_sparse.prefill import topk_sparse

    t = case.tensors("thd")
    assert t.block_indices is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    lengths = t.cu_seqlens_k.diff()
    out: Tensor = topk_sparse.flash_prefill_with_gqa_share_sparse(
        *(t.q, t.k, t.v, None, packed_slots(case), torch.arange(case.sequences).to(lengths)),
        *(t.block_indices.transpose(0, 1), 1, case.block_size),
        *(t.cu_seqlens.clone(), lengths, lengths - t.cu_seqlens.diff(), case.q_len, case.scale),
    )
    return out
