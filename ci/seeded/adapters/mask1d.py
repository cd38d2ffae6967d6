"""Public `mask1d` kernels, at sizes that suit a CPU."""

# mypy: disable-error-code="import-not-found"

import torch
from layouts import causal_ranges, listed, token_places
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Domain

SGLANG = Domain(
    op="mask1d",
    layout="packed",
    dtype="fp16",
    head_dim=(24, 32),
    value_dim="same",
    block_size=(16, 32),
    group="1..4",
    kv_heads="1..2",
    queries="one,few",  # each is a program
    length="1..300",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(SGLANG, backward=False)
def sglang(case: CaseView) -> Tensor:
    """SGLang's attention over Step 5's regions. It takes one KV head, and the mask as lists."""
    from sglang.kernels.ops.attention.step5_dsa_sparse_attention import step5_dsa_sparse_attention

    t, size = case.tensors("thd"), case.block_size
    assert t.block_mask is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    (sequences, rows), blocks = token_places(t.cu_seqlens), t.block_mask.shape[3]
    (owners, positions), (starts, ends) = token_places(t.cu_seqlens_k), causal_ranges(case)
    k, v = t.k.new_zeros(2, case.sequences * blocks * size, case.kv_heads, case.head_dim)
    slots = owners * blocks * size + positions
    k[slots], v[slots] = t.k, t.v
    out = torch.empty_like(t.q)
    for head in range(case.kv_heads):
        ids, counts = listed(t.block_mask[sequences, head, rows])
        group = slice(head * case.group, (head + 1) * case.group)
        step5_dsa_sparse_attention(
            t.q[:, group],
            k[:, head, None],
            v[:, head, None],
            packed=(sequences[:, None] * blocks + ids) << 32 | ids * size,
            counts=counts,
            lengths=ends - starts,
            out=out[:, group],
            scale=case.scale,
            region_size=size,
        )
    return out


# The kernel has 192 channels, blocks of 8 keys, and at most 16 heads in a group.
VLLM = Domain(
    op="mask1d",
    layout="batched",
    head_dim=192,
    value_dim="same",
    block_size=8,
    queries="one,few",  # each is a program in every split
    group="1..3",
    kv_heads="1..2",
    length="1..260",
    sequences="1..2",
    strided=False,
    knobs={"splits": (1, 3)},
)


@sparsecheck.adapter(VLLM, backward=False)
def vllm(case: CaseView) -> Tensor:
    """vLLM's decoding over Step 5's regions, with the mask as lists. Pages are reversed."""
    from vllm.models.step5.common.ops.sparse_decode_attention import sparse_decode_attention

    t, page = case.tensors("bthd"), 16
    assert t.block_mask is not None
    cache = pad(torch.cat([t.k, t.v], dim=3), (0, 0, 0, 0, 0, -case.k_len % page))
    cache = cache.view(-1, page, *cache.shape[2:]).flip(0).transpose(1, 2)
    table = torch.arange(len(cache), device=case.device).flip(0).int().view(case.sequences, -1)
    ends = torch.arange(case.k_len - case.q_len, case.k_len).to(table)
    positions = ends.repeat_interleave(case.kv_heads).repeat(case.sequences)
    mask = t.block_mask.transpose(1, 2).flatten(0, 2)
    ids = torch.arange(mask.shape[1]).to(table)
    regions = ids.where(mask & (ids * 8 <= positions[:, None]), -1).sort().values
    q = t.q.view(-1, case.group, case.head_dim)
    out = torch.empty_like(q)
    sparse_decode_attention(
        *(q, cache, regions, table, positions, torch.ones_like(positions), out),
        scale=case.scale,
        query_len=case.q_len,
        splits=case.knobs["splits"],
    )
    return out.view(t.q.shape)
