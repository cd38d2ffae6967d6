"""Public `pooling` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from calling import Replacing
from layouts import packed_slots, unpacked
from torch import Tensor

import sparsecheck
from sparsecheck import CaseView, Domain

SEER_1D = Domain(
    op="pooling",
    head_dim=64,
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(SEER_1D, backward=False)
def seer_1d(case: CaseView) -> dict[str, Tensor]:
    """SeerAttention's map by key blocks, from its kernel that also attends.

    All is float32: the interpreter has no bf16, and logits are stored in q's type before exp.
    """
    from seer_attn.kernels.varlen.attn_pooling_qkv_varlen_1d import attn_pooling_qkv_varlen

    t = case.tensors("thd")
    q, k = t.q.float(), t.k.float()
    with Replacing("dtype", torch.bfloat16, torch.float32):
        _, pooled = attn_pooling_qkv_varlen(
            q, k, k, t.cu_seqlens, case.k_len, case.scale, case.block_size
        )
    return {"pool1d": pooled}


# The kernel takes whole tiles, no wider than a head.
SEER_2D = Domain(
    op="pooling",
    layout="batched",
    head_dim=64,
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="64..256:64",
    sequences="1..2",
)


@sparsecheck.adapter(SEER_2D, backward=False)
def seer_2d(case: CaseView) -> dict[str, Tensor]:
    """SeerAttention's map by tiles, for batches. As for its other kernel, all is float32."""
    from seer_attn.kernels.attn_pooling_kernel_2d import _attn_fwd

    t, size = case.tensors("bhtd"), case.block_size
    q, k, blocks = t.q.float().contiguous(), t.k.float().contiguous(), case.k_len // size
    out, maxima = torch.empty_like(q), q.new_full((*q.shape[:3], blocks), -65504.0)
    pooled = q.new_zeros(*q.shape[:2], blocks, blocks)
    _attn_fwd[blocks, case.sequences * case.heads](
        *(q, k, k, case.scale, q.new_empty(q.shape[:3]), out, maxima, pooled),
        *(stride for x in (q, k, k, out, maxima, pooled) for stride in x.stride()),
        *(*q.shape[:3], case.group),
        HEAD_DIM=case.head_dim,
        BLOCK_M=size,
        BLOCK_N=size,
        N_DOWNSAMPLE=blocks,
        STAGE=3,
    )
    return {"pool2d": pooled / (pooled.sum(dim=3, keepdim=True) + 1e-6)}


SGLANG = Domain(
    op="pooling",
    empty_sequences=False,
    head_dim=(24, 32),
    block_size=(16, 32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> dict[str, Tensor]:
    """SGLang's block scores for MiniMax: each block's largest logit, less the LSE of all."""
    from sglang.kernels.ops.attention.minimax_sparse.prefill import flash_with_topk_idx as module

    t, slots, size = case.tensors("thd"), packed_slots(case), case.block_size
    assert t.cu_seqlens is not None
    lengths, blocks = t.cu_seqlens.diff(), -(-case.k_len // size)
    scores = t.q.new_full((2, case.heads, len(t.q), blocks), -torch.inf, dtype=torch.float32)

    def grid(tiles: dict[str, int]) -> tuple[int, int]:
        return -(-case.q_len // tiles["BLOCK_SIZE_Q"]), case.sequences * case.heads

    for kind, score in zip(("max", "lse"), scores, strict=True):
        module._flash_attn_fwd_with_block_score_kernel[grid](
            *(t.q, t.k, None, None, None, score, slots, t.cu_seqlens, lengths),
            *(torch.zeros_like(lengths), torch.arange(case.sequences).to(lengths), len(t.k)),
            *(case.heads, case.group, case.head_dim, case.head_dim, size, case.scale, 1.0, 1.0),
            *(False, 1, *t.q.stride(), *t.k.stride(), *[0] * 8, *score.stride(), slots.stride(0)),
            SCORE_TYPE=kind,
            DISABLE_INDEX_VALUE=True,
            IS_FP8=False,
        )
    maxima, sums = (scores - scores[0].amax(dim=2, keepdim=True)).exp2()
    pooled = (maxima / sums.sum(dim=2, keepdim=True)).transpose(0, 1)
    return {"pool1d": unpacked(pooled, t.cu_seqlens, case.q_len).transpose(1, 2)}
