"""Public `sparse-mla` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

from typing import Any

import torch
from calling import deepseek_example
from layouts import causal_ranges, power_of_two
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# The kernel takes whole tiles of 64 slots, and masks an id only if it is after the query.
TILELANG = Domain(
    op="sparse-mla",
    dtype="bf16",
    value_dim=64,
    rope_dim=32,
    group=(8, 16),
    width=(64, 128),
    length="1..200",
    sequences="1..3",
    pad="length",
    strided=False,
    static="group,width,scale",
)


@sparsecheck.adapter(TILELANG, backward=False, conventions=Conventions(lse_base="2"))
def tilelang(case: CaseView) -> tuple[Tensor, Tensor]:
    """TileLang's example."""
    kernel = deepseek_example("sparse_mla_fwd").sparse_mla_fwd
    t = case.tensors("bthd")
    sizes = case.heads, case.value_dim, case.rope_dim, case.width, case.kv_heads
    out, lse = kernel(t.q, t.k, t.block_indices, *sizes, case.scale)
    return out, lse


def attend_with_fla(q: Tensor, latent: Tensor, keys: Tensor, case: CaseView, **more: Any) -> Tensor:
    """In float32, so that the latent's two gradients are added before they are rounded."""
    from fla.ops.dsa.naive import naive_dsa

    k = latent.float()
    v = k[..., : case.value_dim]
    out: Tensor = naive_dsa(q, k, v, None, None, indices=keys.long(), scale=case.scale, **more)
    return out


FLA = Domain(
    op="sparse-mla",
    value_dim=(32, 64),
    rope_dim=(16, 32),
    group="1..8",
    width="1..64",
    length="1..200",
    sequences="1..3",
    layout=("batched", "packed"),
)


@sparsecheck.adapter(FLA, backward=True)
def fla(case: CaseView) -> Tensor:
    """fla's reference for DeepSeek's sparse attention, in torch, over given lists."""
    t = case.tensors("bthd")
    assert t.block_indices is not None
    return attend_with_fla(t.q, t.k, t.block_indices[:, :, 0], case, cu_seqlens=t.cu_seqlens)


def attend_with_sglang(q: Tensor, latent: Tensor, keys: Tensor, case: CaseView) -> Tensor:
    """The kernel is launched here, since its wrapper takes only bf16."""
    from sglang.kernels.ops.attention.dsa import triton_sparse_mla_prefill as module

    out, width = q.new_empty(len(q), case.heads, case.value_dim), keys.shape[1]
    keys = keys.int().contiguous()
    module._sparse_mla_prefill_kernel[(len(q),)](
        *(q, latent, keys, module._topk_length(keys, width), out, case.scale, width),
        H=case.heads,
        BLOCK_H=max(16, power_of_two(case.heads)),
        D_QK=case.head_dim,
        D_V=case.value_dim,
        BLOCK_N=16,
        IDX64=False,
    )
    return out


SGLANG = Domain(
    op="sparse-mla",
    layout="packed",
    value_dim=(32, 64),
    rope_dim=(16, 32),
    group="1..20",
    kv_heads=1,
    queries="one,few",  # each is a program
    width="1..40",
    length="1..200",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> Tensor:
    """SGLang's prefill. It has no causal mask, so the keys after a query become padding."""
    t = case.tensors("thd")
    assert t.block_indices is not None
    ids, (starts, ends) = t.block_indices[:, 0], causal_ranges(case)
    is_seen = (ids >= 0) & (ids < (ends - starts)[:, None])
    return attend_with_sglang(t.q, t.k, torch.where(is_seen, ids + starts[:, None], -1), case)


# The kernel takes whole tiles of 16 heads. A tile has as many slots as a page has keys.
AITER = Domain(
    op="sparse-mla",
    layout="packed",
    value_dim=(32, 64),
    rope_dim=(16, 32),
    group=(16, 32),
    holes=False,  # it takes 0 for the maximum of an empty first tile
    future_blocks=False,
    queries="one,few",  # each is a program
    width="1..40",
    length="1..200",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(AITER, backward=False, conventions=Conventions(empty_out="any"))
def aiter(case: CaseView) -> Tensor:
    """AITER's kernel. It has no causal mask, so the keys after a query become padding."""
    from aiter.ops.triton.attention import unified_attention_sparse_mla as module

    t, page = case.tensors("thd"), 16
    assert t.block_indices is not None
    assert t.cu_seqlens_k is not None
    ids, (starts, ends) = t.block_indices[:, 0], causal_ranges(case)
    is_seen = (ids >= 0) & (ids < (ends - starts)[:, None])
    keys = torch.where(is_seen, ids + starts[:, None], -1).int()
    cache = pad(t.k, (0, 0, 0, 0, 0, -len(t.k) % page)).view(-1, page, 1, case.head_dim)
    out = t.q.new_empty(len(t.q), case.heads, case.value_dim)
    module.unified_attention_sparse_mla(
        *(t.q, cache, out, t.cu_seqlens, case.q_len, t.cu_seqlens_k.diff(), case.k_len),
        *(case.scale, keys, keys.new_zeros(case.sequences, 1), case.value_dim),
    )
    return out
