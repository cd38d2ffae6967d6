"""Adapters for a third public kernel of each operator, and a fourth of some.

    python ci/packages/install.py KERNELS fsa minference nsa seer sglang vllm
    python ci/packages/install.py KERNELS vsa --python 3.12
    PYTHONPATH=KERNELS sparsecheck check ci/seeded/third_adapters.py:topk

Each imports its kernel from PYTHONPATH. The sizes are small, for a CPU.
"""

# mypy: disable-error-code="import-not-found"

import inspect
import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from adapters import _tiles
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _listed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's true columns, then its others, and how many are true."""
    return mask.int().argsort(dim=-1, descending=True, stable=True), mask.sum(dim=-1).int()


def _rows(cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequences = torch.repeat_interleave(cu_seqlens.diff().long())
    return sequences, torch.arange(len(sequences)).to(sequences) - cu_seqlens[sequences]


def _ranges(case: CaseView) -> tuple[Tensor, Tensor]:
    """The keys that each packed query sees under a causal mask."""
    t = case.tensors("thd")
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    sequences, _ = _rows(t.cu_seqlens)
    shifts = (t.cu_seqlens_k - t.cu_seqlens)[sequences + 1]
    return t.cu_seqlens_k[sequences], shifts + torch.arange(1, len(t.q) + 1).to(shifts)


# A block is a page of 128 keys, and each query is a program.
NSA = Domain(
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


@sparsecheck.adapter(NSA, backward=False, conventions=Conventions(empty_out="any"))
def nsa(case: CaseView) -> Tensor:
    """vLLM's prefill for MiniMax M3. It takes no padding, so a spare page stands for that."""
    from vllm.models.minimax_m3.common.ops.sparse_attn import minimax_m3_sparse_attn

    t, pages = case.tensors("thd"), -(-case.k_len // 128) + 1
    assert t.block_indices is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    cache = t.k.new_zeros(case.sequences, pages * 128, case.kv_heads, 2 * case.head_dim)
    cache[_rows(t.cu_seqlens_k)] = torch.cat([t.k, t.v], dim=2)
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


MASK1D = Domain(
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


@sparsecheck.adapter(MASK1D, backward=False)
def mask1d(case: CaseView) -> Tensor:
    """SGLang's attention over Step 5's regions. It takes one KV head, and the mask as lists."""
    from sglang.kernels.ops.attention.step5_dsa_sparse_attention import step5_dsa_sparse_attention

    t, size = case.tensors("thd"), case.block_size
    assert t.block_mask is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    (sequences, rows), blocks = _rows(t.cu_seqlens), t.block_mask.shape[3]
    (owners, positions), (starts, ends) = _rows(t.cu_seqlens_k), _ranges(case)
    k, v = t.k.new_zeros(2, case.sequences * blocks * size, case.kv_heads, case.head_dim)
    slots = owners * blocks * size + positions
    k[slots], v[slots] = t.k, t.v
    out = torch.empty_like(t.q)
    for head in range(case.kv_heads):
        ids, counts = _listed(t.block_mask[sequences, head, rows])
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


# The kernels take whole tiles of 64, and cast their weights to bf16.
MASK2D = Domain(
    op="mask2d",
    layout="batched",
    dtype="bf16",
    head_dim=(32, 64),
    value_dim="same",
    group=1,
    kv_heads="1..2",
    causal=False,
    scale="default",
    block_size=64,
    length="64..256:64",
    query_multiple=64,
    queries="same,fewer,more",
    variable_blocks=(False, True),
    sequences="1..2",
    empty_sequences=False,
    strided=False,
)


@sparsecheck.adapter(MASK2D, backward=True, conventions=Conventions(lse_base="2"))
def mask2d(case: CaseView) -> dict[str, Tensor]:
    """FastVideo's Triton kernels. One list of tile sizes serves a whole batch."""
    from fastvideo_kernel.triton_kernels import block_sparse_attn_triton as module

    t = case.tensors("bhtd")
    assert t.block_mask is not None
    sizes, batches = t.block_lengths, [slice(n, n + 1) for n in range(case.sequences)]
    if sizes is None:
        sizes, batches = t.q.new_full((1, case.k_len // 64), 64).int(), [slice(None)]
    results = []
    for at in batches:
        q, k, v, mask = (x[at].detach() for x in (t.q, t.k, t.v, t.block_mask))
        lists = [x.int().contiguous() for x in (*_listed(mask), *_listed(mask.mT))]
        own = sizes[at][0].contiguous()
        result = module.triton_block_sparse_attn_forward(q, k, v, *lists[:2], own)
        if t.grad_out is not None:
            backward = module.triton_block_sparse_attn_backward
            result += backward(t.grad_out[at], q, k, v, *result, *lists, own)
        results.append(result)
    joined = map(torch.cat, zip(*results, strict=True))
    return dict(zip(("out", "lse", "dq", "dk", "dv"), joined, strict=False))


# The kernel has one KV head for each query head, and takes any type but bf16 for fp16.
_MINFERENCE: dict[str, Any] = {
    "dtype": "fp16",
    "head_dim": (32, 64),
    "value_dim": "same",
    "group": 1,
    "kv_heads": "1..3",
    "length": "1..400",
    "sequences": "1..3",
    "strided": False,
}


def _with_a_spare_tile(case: CaseView) -> list[Tensor]:
    """q, k and v, and the lengths. MInference's kernels point unused slots past a sequence."""
    t, spare = case.tensors("bhtd"), -case.q_len % case.block_size + case.block_size
    lengths = t.q.new_full((case.sequences,), case.q_len, dtype=torch.int32)
    return [*(pad(x, (0, 0, 0, spare)) for x in (t.q, t.k, t.v)), lengths]


MASK2D_4 = Domain(op="mask2d", layout="batched", block_size=(32, 64), **_MINFERENCE)


@sparsecheck.adapter(MASK2D_4, backward=False, conventions=Conventions(empty_out="any"))
def mask2d_4(case: CaseView) -> Tensor:
    """MInference's block-sparse kernel, with the mask as lists."""
    from minference.ops.block_sparse_flash_attention import _triton_block_sparse_attention

    mask, size = case.tensors("bhtd").block_mask, case.block_size
    assert mask is not None
    ids, counts = _listed(pad(mask.tril(), (0, 0, 0, 1)))
    is_live = torch.arange(mask.shape[3], device=case.device) < counts[..., None]
    lists = ids.where(is_live, mask.shape[3]).int().contiguous()
    inputs = _with_a_spare_tile(case)
    out: Tensor = _triton_block_sparse_attention(*inputs, lists, case.scale, size, size)
    return out[:, :, : case.q_len]


@sparsecheck.adapter(Domain(op="vertical-slash", **_MINFERENCE), backward=False)
def vertical_slash(case: CaseView) -> Tensor:
    """MInference's first kernel, which takes every key as a column."""
    from minference.ops.pit_sparse_flash_attention import triton_sparse_forward

    t, size, inputs = case.tensors("bhtd"), case.block_size, _with_a_spare_tile(case)
    batch, heads, length, _ = inputs[0].shape
    mask = torch.zeros(batch, heads, length // size, length, dtype=torch.bool, device=case.device)
    for at in product(range(batch), range(heads), range(length // size - 1)):
        end = (at[2] + 1) * size
        mask[at][t.columns[at[:2]].long()] = True
        for first in _tiles(t.diagonals[at[:2]].tolist(), end, size):
            mask[at][first : first + size] = True
        mask[at][end:] = False
    keys, counts = _listed(mask)
    out: Tensor = triton_sparse_forward(*inputs, counts, keys.int(), case.scale, size, size)
    return out[:, :, : case.q_len]


DENSE = Domain(
    op="dense",
    layout="packed",
    dtype="fp16",
    head_dim=(24, 32),
    value_dim="same",
    group="1..3",
    kv_heads="1..2",
    causal=(True, False),
    window="none",
    sinks="none",
    length="1..300",
    sequences="1..3",
)


# Without a causal mask, very negative logits give NaN in dq.
@sparsecheck.adapter(DENSE, backward=Domain(op="dense", causal=True))
def dense(case: CaseView) -> Tensor:
    """The flash attention that comes with Flash Sparse Attention's NSA."""
    from nsa_ref.ops.flash_attention import flash_attention_varlen

    t = case.tensors("thd")
    lengths = t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len
    causal, interleaved = int(case.causal), 0  # the interpreter takes no bool as an argument
    out: Tensor = flash_attention_varlen(t.q, t.k, t.v, *lengths, causal, case.scale, interleaved)
    return out


DENSE_4 = Domain(
    op="dense",
    layout="packed",
    head_dim=(24, 32, 64),
    value_dim="same",
    group="1..3",
    kv_heads="1..2",
    causal=(True, False),
    window="none,2,17,100",  # it is passed less one, and 0 means none
    lookahead="none,5,70",
    sinks="none",  # it multiplies a sink by log2(e) in half precision
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(DENSE_4, backward=False)
def dense_4(case: CaseView) -> Tensor:
    """vLLM's prefill without a cache."""
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    t = case.tensors("thd")
    assert t.cu_seqlens is not None
    out = t.q.new_empty(t.q.shape)
    context_attention_fwd(
        *(t.q, t.k, t.v, out, t.cu_seqlens[:-1], t.cu_seqlens.diff(), case.q_len),
        is_causal=case.causal,
        softmax_scale=case.scale,
        sliding_window_q=case.window and case.window - 1,
        sliding_window_k=case.lookahead,
    )
    return out


# A block is a page of 128 keys. The kernel reads no more slots than its sequence has blocks.
DECODE = Domain(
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


@sparsecheck.adapter(DECODE, backward=False, conventions=Conventions(empty_out="any"))
def decode(case: CaseView) -> Tensor:
    """vLLM's decoding for MiniMax M3, which chooses its own splits."""
    from vllm.models.minimax_m3.common.ops.sparse_attn import minimax_m3_sparse_attn_decode

    t = case.tensors("thd")
    assert t.block_indices is not None
    cache, out = torch.cat([t.k, t.v], dim=3).transpose(1, 2), t.q.new_empty(t.q.shape)
    lists = t.block_indices.transpose(0, 1), t.block_table, t.cache_seqlens
    minimax_m3_sparse_attn_decode(t.q, cache, *lists, case.kv_heads, case.scale, out, 1)
    return out


ATTENTION = Domain(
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


@sparsecheck.adapter(ATTENTION, backward=False, conventions=Conventions(alibi_zero="first-query"))
def attention(case: CaseView) -> Tensor:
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
        softmax_segm_output=parts.new_empty(*parts.shape, _power_of_two(case.value_dim)),
        softmax_segm_max=parts,
        softmax_segm_expsum=torch.empty_like(parts),
    )
    return out


_LATENT: dict[str, Any] = {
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


@sparsecheck.adapter(Domain(**_LATENT, group="2..20", window="none,7,100"), backward=False)
def mla_decode(case: CaseView) -> tuple[Tensor, Tensor]:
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


@sparsecheck.adapter(Domain(**_LATENT, group="1..20", queries="one,few"), backward=False)
def mla_decode_4(case: CaseView) -> tuple[Tensor, Tensor]:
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


def _attend_listed(q: Tensor, latent: Tensor, keys: Tensor, case: CaseView) -> Tensor:
    """The kernel is launched here, since its wrapper takes only bf16."""
    from sglang.kernels.ops.attention.dsa import triton_sparse_mla_prefill as module

    out, width = q.new_empty(len(q), case.heads, case.value_dim), keys.shape[1]
    keys = keys.int().contiguous()
    module._sparse_mla_prefill_kernel[(len(q),)](
        *(q, latent, keys, module._topk_length(keys, width), out, case.scale, width),
        H=case.heads,
        BLOCK_H=max(16, _power_of_two(case.heads)),
        D_QK=case.head_dim,
        D_V=case.value_dim,
        BLOCK_N=16,
        IDX64=False,
    )
    return out


SPARSE_MLA = Domain(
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


@sparsecheck.adapter(SPARSE_MLA, backward=False)
def sparse_mla(case: CaseView) -> Tensor:
    """SGLang's prefill. It has no causal mask, so the keys after a query become padding."""
    t = case.tensors("thd")
    assert t.block_indices is not None
    ids, (starts, ends) = t.block_indices[:, 0], _ranges(case)
    is_seen = (ids >= 0) & (ids < (ends - starts)[:, None])
    return _attend_listed(t.q, t.k, torch.where(is_seen, ids + starts[:, None], -1), case)


# The kernel takes whole tiles, no wider than a head.
POOLING = Domain(
    op="pooling",
    layout="batched",
    head_dim=64,
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="64..256:64",
    sequences="1..2",
)


@sparsecheck.adapter(POOLING, backward=False)
def pooling(case: CaseView) -> dict[str, Tensor]:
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


class _CountingInFloats(TorchFunctionMode):
    """On a CPU, `torch.histc` takes no integers."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.histc:
            return func(args[0].float(), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


NSA_FULL = Domain(
    op="nsa-full",
    layout="packed",
    dtype="fp16",
    empty_sequences=False,
    head_dim=(16, 32),
    value_dim="same",
    group=1,  # it ranks blocks by the one query head that has the KV head's index
    kv_heads="1..2",
    block_size=16,
    top_k="3..5",
    window="none,20",
    length="16..110",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(NSA_FULL, backward=True)
def nsa_full(case: CaseView) -> dict[str, Tensor]:
    """Flash Sparse Attention's compression and top-k, inside fla-org's first reference in torch."""
    from native_sparse_attention.ops.naive import compression, naive_nsa
    from nsa_ref.ops.compressed_attention import compressed_attention

    t, size = case.tensors("thd"), case.block_size
    assert t.cu_seqlens is not None
    lengths, pool = t.cu_seqlens.diff(), inspect.unwrap(compression)  # without torch.compile
    pairs = zip(*(x[None].float().split(lengths.tolist(), 1) for x in (t.k, t.v)), strict=True)
    means = [torch.cat(pool(k, v, size))[:, : k.shape[1] // size] for k, v in pairs]
    k_cmp, v_cmp = torch.cat(means, dim=1).to(t.q.dtype)
    offsets = pad((lengths // size).cumsum(0), (1, 0)).int()
    with _CountingInFloats():
        o_cmp, ids = compressed_attention(
            *(t.q, k_cmp, v_cmp, size, size, size, case.top_k, t.cu_seqlens, offsets),
            *(case.q_len, case.k_len // size, case.scale),
            parallel_topk_compute=True,  # or else it ranks in bf16
        )
    indices = pad(ids.transpose(0, 1), (0, case.top_k - ids.shape[2]), value=-1)
    g_swa = t.g_swa if case.window else t.g_slc  # it is read even without a window
    rest = naive_nsa(
        *(x[None].float() for x in (t.q, t.k, t.v, t.g_slc, g_swa)),
        block_indices=indices[None].long(),
        block_size=size,
        window_size=case.window or 0,
        scale=case.scale,
        cu_seqlens=t.cu_seqlens,
    )
    out = t.g_cmp[..., None].float() * o_cmp + rest[0]
    return {"o_cmp": o_cmp, "indices": indices, "out": out.to(t.q.dtype)}


def _logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Of the keys before `ends`. A page has 16 keys, then their scales. Pages are reversed."""
    from vllm.models.step5.common.ops.sparse_indexer_scores import paged_mqa_logits_sm90

    q, k = (x.to(torch.float8_e4m3fn) for x in (q, k))
    spare = -len(k) % 16
    keys = pad(k.view(torch.uint8), (0, 0, 0, spare)).view(-1, 16 * 256)
    scales = pad(k_scale, (0, spare)).contiguous().view(-1, 16).view(torch.uint8)
    pages = torch.cat([keys, scales], dim=1).flip(0).view(-1, 16, 1, 260)
    table = torch.arange(len(pages)).flip(0).to(ends).expand(len(q), -1)
    logits: Tensor = paged_mqa_logits_sm90(q[:, None], pages, weights, table, ends, len(k))
    return logits


# The kernel has 256 channels, and a program for each row and 32 keys.
INDEXER = Domain(
    op="indexer",
    head_dim=256,
    group=(4, 8, 16),
    queries="one,few",
    length="1..100",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(INDEXER, backward=False)
def indexer(case: CaseView) -> Tensor:
    """vLLM's scores for Step 5. It has no `starts`, so the logits before them become -inf."""
    t = case.tensors("thd")
    logits = _logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.ends)
    keys = torch.arange(logits.shape[1], device=case.device)
    return logits.masked_fill(keys < t.starts[:, None], -torch.inf)


def _best(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """Each range is moved to the front, so that at a tie its keys win against the padding."""
    from sglang.kernels.ops.moe.gate_topk import gate_topk

    keys = starts[:, None].long() + torch.arange(max(scores.shape[1], top_k)).to(scores.device)
    own = pad(scores, (0, keys.shape[1])).gather(1, keys)
    _, indices = gate_topk(own.masked_fill(keys >= ends[:, None], -torch.inf), top_k)
    best: Tensor = indices + starts[:, None]
    return best.where(best < ends[:, None], -1)


TOPK = Domain(op="topk", top_k=(2, 3, 8), queries="one,few", length="1..70", sequences="1..2")


@sparsecheck.adapter(TOPK, backward=False)
def topk(case: CaseView) -> Tensor:
    """SGLang's streaming top-k of experts."""
    t = case.tensors("thd")
    return _best(t.scores, t.starts, t.ends, case.top_k)


MERGE = Domain(
    op="merge", value_dim=(16, 64), parts="1..9", group="1..3", length="1..20", sequences="1..2"
)


@sparsecheck.adapter(MERGE, backward=False, conventions=Conventions(lse_base="2"))
def merge(case: CaseView) -> tuple[Tensor, Tensor]:
    """vLLM's merge of MLA's segments. It takes a count of parts, so the empty ones go last."""
    from vllm.v1.attention.ops.rocm_aiter_mla_merge import merge_mla_segments_triton

    t = case.tensors("thd")
    tokens, heads, parts = t.partial_lse.shape
    order, counts = _listed(t.partial_lse > -torch.inf)
    spare = _power_of_two(parts) - parts
    lses = pad(t.partial_lse.take_along_dim(order, 2), (0, spare))
    outs = pad(t.partial_out.take_along_dim(order[..., None], 2), (0, 0, 0, spare))
    # One count serves all of a token's heads, so they are its heads only where theirs agree.
    rows = (tokens, heads) if bool((counts == counts[:, :1]).all()) else (tokens * heads, 1)
    outs, lses = (x.reshape(*rows, *x.shape[2:]).contiguous() for x in (outs, lses))
    counts = counts.reshape(rows)[:, 0].contiguous()
    out, lse = merge_mla_segments_triton(outs, lses, torch.ones_like(lses), counts, 1, outs.dtype)
    return out.view(tokens, heads, -1), lse.view(tokens, heads) / math.log(2)


DSA = Domain(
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


@sparsecheck.adapter(DSA, backward=False, conventions=Conventions(out_of_range="any"))
def dsa(case: CaseView) -> dict[str, Tensor]:
    """DeepGEMM's quantiser in torch, then this file's indexer, top-k and sparse MLA."""
    from vllm.third_party.deep_gemm.utils.math import per_token_cast_to_fp8

    t = case.tensors("thd")
    results: dict[str, Tensor] = {}
    for name, x in ("q", t.index_q), ("k", t.index_k):
        fp8, scales = per_token_cast_to_fp8(x.flatten(0, 1), False, case.index_dim)
        results |= {f"{name}_fp8": fp8.view(x.shape), f"{name}_scales": scales.view(x.shape[:2])}

    starts, ends = _ranges(case)
    index_k = results["k_fp8"][:, 0], results["k_scales"][:, 0]
    logits = _logits(results["q_fp8"], *index_k, t.index_weights * results["q_scales"], ends)
    keys = _best(logits, starts, ends, case.top_k)
    return results | {
        "logits": logits[:, None],
        "indices": torch.where(keys < 0, keys, keys - starts[:, None])[:, None],
        "out": _attend_listed(t.q, t.k, keys, case),
    }
