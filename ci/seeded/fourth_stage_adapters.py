"""Adapters for a fifth public kernel of MLA and of the operators that score, choose or merge.

    PYTHONPATH=KERNELS sparsecheck check ci/seeded/fourth_stage_adapters.py:topk

docs/measurements.md says how to fill KERNELS. The sizes are small, for a CPU.
"""

# mypy: disable-error-code="import-not-found"

from unittest.mock import patch

import torch
from fourth_adapters import _packed_slots, _paged_slots, _unpacked
from third_adapters import _power_of_two, _ranges, _rows
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain

# The kernel takes whole tiles of 16 heads. A tile has as many slots as a page has keys.
SPARSE_MLA = Domain(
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


@sparsecheck.adapter(SPARSE_MLA, backward=False, conventions=Conventions(empty_out="any"))
def sparse_mla(case: CaseView) -> Tensor:
    """AITER's kernel. It has no causal mask, so the keys after a query become padding."""
    from aiter.ops.triton.attention import unified_attention_sparse_mla as module

    t, page = case.tensors("thd"), 16
    assert t.block_indices is not None
    assert t.cu_seqlens_k is not None
    ids, (starts, ends) = t.block_indices[:, 0], _ranges(case)
    is_seen = (ids >= 0) & (ids < (ends - starts)[:, None])
    keys = torch.where(is_seen, ids + starts[:, None], -1).int()
    cache = pad(t.k, (0, 0, 0, 0, 0, -len(t.k) % page)).view(-1, page, 1, case.head_dim)
    out = t.q.new_empty(len(t.q), case.heads, case.value_dim)
    module.unified_attention_sparse_mla(
        *(t.q, cache, out, t.cu_seqlens, case.q_len, t.cu_seqlens_k.diff(), case.k_len),
        *(case.scale, keys, keys.new_zeros(case.sequences, 1), case.value_dim),
    )
    return out


MLA_DECODE = Domain(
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


@sparsecheck.adapter(MLA_DECODE, backward=False)
def mla_decode(case: CaseView) -> Tensor:
    """LightLLM's three kernels. They are launched here, since its wrappers need a GPU."""
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding as planning
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding_stage1 as stage1
    from lightllm.models.deepseek2.triton_kernel import gqa_flash_decoding_stage2 as stage2

    t, programs, slots = case.tensors("thd"), case.splits, _paged_slots(case)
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


MLA_DECODE_6 = Domain(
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


@sparsecheck.adapter(MLA_DECODE_6, backward=False)
def mla_decode_6(case: CaseView) -> Tensor:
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


POOLING = Domain(
    op="pooling",
    empty_sequences=False,
    head_dim=(24, 32),
    block_size=(16, 32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..200",
    sequences="1..3",
)


@sparsecheck.adapter(POOLING, backward=False)
def pooling(case: CaseView) -> dict[str, Tensor]:
    """SGLang's block scores for MiniMax: each block's largest logit, less the LSE of all."""
    from sglang.kernels.ops.attention.minimax_sparse.prefill import flash_with_topk_idx as module

    t, slots, size = case.tensors("thd"), _packed_slots(case), case.block_size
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
    return {"pool1d": _unpacked(pooled, t.cu_seqlens, case.q_len).transpose(1, 2)}


NSA_FULL = Domain(
    op="nsa-full",
    layout="packed",
    dtype="fp16",  # a wrapper refuses the float32 fallback
    queries="one",
    empty_sequences=False,
    head_dim=(24, 32),
    value_dim="same",
    block_size=(16, 32),
    top_k="3..5",
    window="none,20,150",
    group="1..4",
    kv_heads="1..2",
    length="1..220",
    sequences="1..3",
)


def _means(x: Tensor, offsets: Tensor, size: int, blocks: int) -> Tensor:
    """Launched here in float32, since the kernel sums in its input's type."""
    from native_sparse_attention.ops.triton import utils, weighted_pool

    _, own = utils.get_compressed_seqlens(offsets, size, size)
    x, (_, heads, channels) = x.float(), x.shape
    means = x.new_empty(int(own[-1]), heads, channels)
    weighted_pool.sliding_pool_fwd_kernel[len(own) - 1, heads, blocks](
        *(x, means, None, offsets, own, channels, size, size, *x.stride(), *means.stride(), 0, 0),
        BLOCK_SIZE_K=size,
        BLOCK_SIZE_D=_power_of_two(channels),
    )
    return _unpacked(means, own, blocks)


def _slide(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, case: CaseView) -> Tensor:
    """Over a cache of the window's keys. In float32 too, since the kernel rounds q * k."""
    from native_sparse_attention.ops.triton.flash_attention_decode import decode_kernel

    seen = lengths.clamp(max=case.window)
    offsets = pad(seen.cumsum(0), (1, 0))
    sequences, positions = _rows(offsets)
    last = sequences, positions + (lengths - seen)[sequences]
    k, v = (_unpacked(x[last].float(), offsets, case.window) for x in (k, v))
    tensors = q.float(), k, v, (out := q.new_empty(q.shape))
    decode_kernel[case.heads, -(-case.sequences // 2)](
        *(*tensors, seen, case.sequences, case.group, case.head_dim, case.scale),
        *(stride for x in tensors for stride in x.stride()),
        BLOCK_SIZE_B=2,
        BLOCK_SIZE_K=128,
        BLOCK_SIZE_D=_power_of_two(case.head_dim),
    )
    return out


@sparsecheck.adapter(NSA_FULL, backward=False)
def nsa_full(case: CaseView) -> dict[str, Tensor]:
    """A decoding step of native-sparse-attention-triton. Its compression is in torch."""
    from native_sparse_attention.ops.torch import compressed_attention_decode as compression
    from native_sparse_attention.ops.triton import topk_sparse_attention_decode as selection

    t, size = case.tensors("thd"), case.block_size
    assert t.cu_seqlens_k is not None
    lengths = t.cu_seqlens_k.diff()
    means = (_means(x, t.cu_seqlens_k, size, case.k_len // size) for x in (t.k, t.v))
    o_cmp, ids = compression.compressed_attention_decode(
        *(t.q.float(), *means, lengths, lengths // size, size, size, size, case.top_k),
        sm_scale=case.scale,
    )
    k, v = (_unpacked(x, t.cu_seqlens_k, case.k_len) for x in (t.k, t.v))
    o_slc = selection.topk_sparse_attention_decode(t.q, k, v, ids, size, lengths, case.scale)
    results = {"o_cmp": o_cmp.to(t.q.dtype), "o_slc": o_slc}
    out = t.g_cmp[..., None] * o_cmp + t.g_slc[..., None].float() * o_slc
    if case.window:
        results["o_swa"] = _slide(t.q, k, v, lengths, case)
        out += t.g_swa[..., None].float() * results["o_swa"]
    indices = pad(ids.transpose(0, 1), (0, case.top_k - ids.shape[2]), value=-1)
    return results | {"indices": indices, "out": out.to(t.q.dtype)}


INDEXER = Domain(
    op="indexer",
    head_dim=(32, 64),
    group=(16, 32),
    queries="fewer,one,few",
    length="1..400",
    sequences="1..4",
)


@sparsecheck.adapter(INDEXER, backward=False)
def indexer(case: CaseView) -> Tensor:
    """AITER's kernel. It is launched here, since its wrapper passes options for AMD's GPUs."""
    from aiter.ops.triton._triton_kernels.attention.fp8_mqa_logits import _fp8_mqa_logits_kernel

    t = case.tensors("thd")
    k = t.k[:, 0]
    logits: Tensor = t.weights.new_full((len(t.q), len(k)), -torch.inf)
    _fp8_mqa_logits_kernel[(len(t.q),)](
        *(t.q, k, t.k_scale.contiguous(), t.weights, t.starts, t.ends, logits, *logits.shape),
        *(case.heads, case.head_dim),
        *(stride for x in (t.q, k, t.weights, logits) for stride in x.stride()),
        BLOCK_KV=128,
        num_stages=2,
    )
    return logits


def _best(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """The kernels have no ranges, so the scores outside them become their own filler."""
    from aiter.ops.triton.topk import topk as choose

    keys = torch.arange(scores.shape[1], device=scores.device)
    lowest = torch.finfo(scores.dtype).min
    is_outside = (keys < starts[:, None]) | (keys >= ends[:, None])
    values, indices = choose(scores.masked_fill(is_outside, lowest), top_k)
    return torch.where(values == lowest, -1, indices.int())


# Rows of over 1,024 scores are also sorted, by products that spoil an infinity or a -0.
TOPK = Domain(
    op="topk",
    scores=("normal", "ties", "equal", "near-equal", "negative", "wide", "ascending", "descending"),
    top_k=(1, 3, 8, 33),
    queries="one,few",
    length="1..2200",
    sequences="1..2",
)


@sparsecheck.adapter(TOPK, backward=False)
def topk(case: CaseView) -> Tensor:
    """AITER's top-k, in one stage or two."""
    t = case.tensors("thd")
    return _best(t.scores, t.starts, t.ends, case.top_k)


MERGE = Domain(
    op="merge", value_dim=(16, 64), parts="1..9", group="1..3", length="1..12", sequences="1..2"
)


@sparsecheck.adapter(MERGE, backward=False)
def merge(case: CaseView) -> tuple[Tensor, Tensor]:
    """SGLang's merge over the ranks that share a context."""
    from sglang.kernels.ops.attention.dcp_kernels import dcp_lse_combine_triton

    t = case.tensors("thd")
    parts = t.partial_out.movedim(2, 0), t.partial_lse.movedim(2, 0)
    out, lse = dcp_lse_combine_triton(*parts, return_lse=True)
    return out, lse


# The attention takes whole tiles of 64 slots.
DSA = Domain(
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


@sparsecheck.adapter(DSA, backward=False, conventions=Conventions(out_of_range="any"))
def dsa(case: CaseView) -> dict[str, Tensor]:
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
        _unpacked(x[:, 0], t.cu_seqlens_k, pages * page).view(-1, page, *x.shape[2:])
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
    ids = _best(own, torch.zeros_like(ends), ends, case.top_k)

    starts = _ranges(case)[0][:, None]
    keys = pad(torch.where(ids < 0, ids, ids + starts), (0, -case.top_k % 64), value=-1)
    sizes = case.heads, case.value_dim, case.rope_dim, keys.shape[1]
    q, latent = (x[None].bfloat16() for x in (t.q, t.k))  # also under the float32 fallback
    out, _ = sparse_mla_fwd(*sizes, sm_scale=case.scale)(q, latent, keys[None, :, None])
    logits = own[:, None, _rows(t.cu_seqlens_k)[1]]
    return results | {"logits": logits, "indices": ids[:, None], "out": out[0].to(t.q.dtype)}
