"""Adapters for a second public kernel of those operators where no preset gives one.

    python ci/packages/install.py KERNELS fla seer sglang tilelang-examples
    PYTHONPATH=KERNELS sparsecheck check ci/seeded/more_adapters.py:topk

Each imports its kernel from PYTHONPATH. The sizes are small, for a CPU.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable
from typing import Any

import torch
from adapters import deepseek_example
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

import sparsecheck
from sparsecheck import CaseView, Domain

DENSE = Domain(
    op="dense",
    layout=("batched", "packed"),
    dtype="fp16",
    head_dim=32,
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    window="none,17,100",
    length="1..150",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(DENSE, backward=True)
def dense(case: CaseView) -> Tensor:
    """fla's Wall attention, which is plain attention where no channel decays."""
    from fla.ops.wall_attn.parallel import parallel_wall_attn

    t = case.tensors("bthd")
    decay = torch.zeros_like(t.q, dtype=torch.float32)
    out: Tensor = parallel_wall_attn(
        t.q, t.k, t.v, decay, scale=case.scale, window_size=case.window, cu_seqlens=t.cu_seqlens
    )
    return out


# At 288 channels, as at 576, the kernel has a tile of its own for RoPE.
MLA_DECODE = Domain(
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


@sparsecheck.adapter(MLA_DECODE, backward=False)
def mla_decode(case: CaseView) -> tuple[Tensor, Tensor]:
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


def _attend_listed(q: Tensor, latent: Tensor, keys: Tensor, case: CaseView, **more: Any) -> Tensor:
    """In float32, so that the latent's two gradients are added before they are rounded."""
    from fla.ops.dsa.naive import naive_dsa

    k = latent.float()
    v = k[..., : case.value_dim]
    out: Tensor = naive_dsa(q, k, v, None, None, indices=keys.long(), scale=case.scale, **more)
    return out


SPARSE_MLA = Domain(
    op="sparse-mla",
    value_dim=(32, 64),
    rope_dim=(16, 32),
    group="1..8",
    width="1..64",
    length="1..200",
    sequences="1..3",
    layout=("batched", "packed"),
)


@sparsecheck.adapter(SPARSE_MLA, backward=True)
def sparse_mla(case: CaseView) -> Tensor:
    """fla's reference for DeepSeek's sparse attention, in torch, over given lists."""
    t = case.tensors("bthd")
    assert t.block_indices is not None
    return _attend_listed(t.q, t.k, t.block_indices[:, :, 0], case, cu_seqlens=t.cu_seqlens)


class _Replacing(TorchFunctionMode):
    """Replaces one value of a keyword in every call of a torch function."""

    def __init__(self, keyword: str, old: object, new: object) -> None:
        super().__init__()
        self.keyword, self.old, self.new = keyword, old, new

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get(self.keyword) == self.old:
            kwargs = kwargs | {self.keyword: self.new}
        return func(*args, **kwargs)


POOLING = Domain(
    op="pooling",
    head_dim=64,
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(POOLING, backward=False)
def pooling(case: CaseView) -> dict[str, Tensor]:
    """SeerAttention's map by key blocks, from its kernel that also attends.

    All is float32: the interpreter has no bf16, and logits are stored in q's type before exp.
    """
    from seer_attn.kernels.varlen.attn_pooling_qkv_varlen_1d import attn_pooling_qkv_varlen

    t = case.tensors("thd")
    q, k = t.q.float(), t.k.float()
    with _Replacing("dtype", torch.bfloat16, torch.float32):
        _, pooled = attn_pooling_qkv_varlen(
            q, k, k, t.cu_seqlens, case.k_len, case.scale, case.block_size
        )
    return {"pool1d": pooled}


def _logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, *ranges: Tensor) -> Tensor:
    """The function takes keys that are already scaled, and makes its masks on "cuda"."""
    reference = deepseek_example("fp8_lighting_indexer").ref_fp8_mqa_logits
    with _Replacing("device", "cuda", q.device):
        logits: Tensor = reference(q, k.float() * k_scale[:, None], weights, *ranges)[0]
    return logits


INDEXER = Domain(op="indexer", head_dim=(32, 64), group="1..16", length="1..600", sequences="1..4")


@sparsecheck.adapter(INDEXER, backward=False)
def indexer(case: CaseView) -> Tensor:
    """The reference of TileLang's example, in torch."""
    t = case.tensors("thd")
    return _logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.starts, t.ends)


TOPK = Domain(op="topk", top_k=(1, 3, 8), length="1..600", sequences="1..3")


@sparsecheck.adapter(TOPK, backward=False)
def topk(case: CaseView) -> Tensor:
    """SGLang's top-k of the ranks' candidates. Here each `top_k` keys are one rank's."""
    from sglang.kernels.ops.speculative.dflash_candidates import merge_candidates

    t, top_k = case.tensors("thd"), case.top_k
    rows, columns = t.scores.shape
    ranks = 1 << (max(columns - 1, 0) // top_k).bit_length()  # it needs a power of two
    keys = torch.arange(ranks * top_k, device=case.device).expand(rows, -1)
    scores = pad(t.scores, (0, ranks * top_k - columns))
    scores = scores.masked_fill((keys < t.starts[:, None]) | (keys >= t.ends[:, None]), -torch.inf)
    gathered = torch.stack([x.view(rows, ranks, top_k) for x in (scores, keys.float())], dim=2)
    indices, values = merge_candidates(gathered.flatten(1), top_k, multiplier=1.0, softcap=None)
    # It strikes a chosen score out with -inf, so the indices of such values repeat.
    return torch.where(values == -torch.inf, -1, indices.int())


DSA = Domain(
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


@sparsecheck.adapter(DSA, backward=False)
def dsa(case: CaseView) -> dict[str, Tensor]:
    """In torch: the quantiser and logits of TileLang's example, then fla's top-k and attention."""
    from fla.ops.dsa.naive import naive_dsa_indexer

    t, cast = case.tensors("thd"), deepseek_example("utils").per_custom_dims_cast_to_fp8
    assert t.cu_seqlens is not None
    q_fp8, q_scales = cast(t.index_q, (0, 1), False)
    k_fp8, k_scales = cast(t.index_k, (0, 1), False)
    q_scales, k_scales = q_scales.reshape(q_fp8.shape[:2]), k_scales.reshape(k_fp8.shape[:2])

    starts = t.cu_seqlens[:-1].repeat_interleave(t.cu_seqlens.diff())
    ends = torch.arange(1, len(t.q) + 1).to(starts)
    weights = t.index_weights * q_scales
    logits = _logits(q_fp8, k_fp8[:, 0], k_scales[:, 0], weights, starts, ends)
    # It forms the same logits once more, and keeps them to itself.
    scored = q_fp8[None], (k_fp8[:, 0].float() * k_scales)[None], weights[None]
    keys = naive_dsa_indexer(*scored, case.top_k, 1.0, "relu", t.cu_seqlens)
    out = _attend_listed(t.q[None], t.k[None], keys, case, cu_seqlens=t.cu_seqlens)
    return {
        "q_scales": q_scales,
        "q_fp8": q_fp8,
        "k_scales": k_scales,
        "k_fp8": k_fp8,
        "logits": logits[:, None],
        "indices": keys[0, :, None],
        "out": out[0],
    }
