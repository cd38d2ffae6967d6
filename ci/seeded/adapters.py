"""Adapters for public kernels of the operators that no package's preset covers.

    python ci/packages/install.py KERNELS minference sglang tilelang-examples vllm
    PYTHONPATH=KERNELS sparsecheck check ci/seeded/adapters.py:topk

Each imports its kernel from PYTHONPATH. The sizes are small, for a CPU.
"""

import importlib.util
from itertools import product
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain


def deepseek_example(name: str) -> ModuleType:
    """TileLang's examples import their neighbours, so they need their folder on the path."""
    spec = importlib.util.find_spec(f"examples.deepseek_v32.{name}")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"examples.deepseek_v32.{name}")
    return sparsecheck.import_file(spec.origin)


# The kernel takes whole tiles of 64 slots, and masks an id only if it is after the query.
SPARSE_MLA = Domain(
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


@sparsecheck.adapter(SPARSE_MLA, backward=False, conventions=Conventions(lse_base="2"))
def sparse_mla(case: CaseView) -> tuple[Tensor, Tensor]:
    """TileLang's example."""
    kernel = deepseek_example("sparse_mla_fwd").sparse_mla_fwd
    t = case.tensors("bthd")
    sizes = case.heads, case.value_dim, case.rope_dim, case.width, case.kv_heads
    out, lse = kernel(t.q, t.k, t.block_indices, *sizes, case.scale)
    return out, lse


def _logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, *ranges: Tensor) -> Tensor:
    """Unmasked, since the kernel that masks them addresses single threads."""
    kernel = deepseek_example("fp8_lighting_indexer").mqa_attn_return_logits_interface
    logits: Tensor = kernel(q, k, k_scale, weights, *ranges, clean_logits=False)
    return logits


INDEXER = Domain(
    op="indexer",
    head_dim=(32, 64),
    group=(16, 32),
    length="1..600",
    sequences="1..4",
    strided=False,
    static="head_dim,group",
)


@sparsecheck.adapter(INDEXER, backward=False, conventions=Conventions(out_of_range="any"))
def indexer(case: CaseView) -> Tensor:
    """TileLang's example."""
    t = case.tensors("thd")
    return _logits(t.q, t.k[:, 0], t.k_scale, t.weights, t.starts, t.ends)


def _best(scores: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """The kernel has no ranges, so the scores outside them become -inf."""
    from sglang.kernels.ops.speculative.dflash_candidates import topk_packed

    keys = torch.arange(scores.shape[1], device=scores.device)
    scores = scores.masked_fill((keys < starts[:, None]) | (keys >= ends[:, None]), -torch.inf)
    values, indices = topk_packed(scores, top_k, 0).split(top_k, dim=1)
    # It strikes a chosen score out with -inf, so the indices of such values repeat.
    return torch.where(values == -torch.inf, -1, indices.int())


# The kernel's chunks hold 1,024 keys.
TOPK = Domain(op="topk", top_k=(1, 3, 8), length="1..2200", sequences="1..3")


@sparsecheck.adapter(TOPK, backward=False)
def topk(case: CaseView) -> Tensor:
    """SGLang's top-k of draft tokens: of each chunk, and then of the chunks' best."""
    t = case.tensors("thd")
    return _best(t.scores, t.starts, t.ends, case.top_k)


def _tiles(diagonals: list[int], end: int, size: int) -> list[int]:
    """The first keys of the tiles for the `size` queries before `end`."""
    firsts, reached = [], 0
    for diagonal in sorted(diagonals, reverse=True):
        if diagonal < end and (needed := max(end - diagonal, size)) > reached:
            firsts.append(max(reached, needed - size))
            reached = firsts[-1] + size
    return firsts


def _lists(columns: Tensor, diagonals: Tensor, rows: int, size: int) -> list[Tensor]:
    """What MInference's CUDA extension gives: counts and lists of tiles, then of other columns."""
    shape = (*columns.shape[:2], rows)
    widths = (), diagonals.shape[2:], (), columns.shape[2:]
    lists = [columns.new_zeros((*shape, *width), dtype=torch.int32) for width in widths]
    for at in product(*map(range, shape)):
        tiles = _tiles(diagonals[at[:2]].tolist(), (at[2] + 1) * size, size)
        covered = {key for first in tiles for key in range(first, first + size)}
        others = sorted({key for key in columns[at[:2]].tolist() if key < tiles[-1]} - covered)
        for counts, slots, keys in (*lists[:2], tiles), (*lists[2:], others):
            counts[at] = len(keys)
            slots[at][: len(keys)] = torch.tensor(keys)
    return lists


# The kernel has one KV head for each query head, and takes any type but bf16 for fp16.
VERTICAL_SLASH = Domain(
    op="vertical-slash",
    dtype="fp16",
    head_dim=(32, 64),
    value_dim="same",
    group=1,
    kv_heads="1..3",
    length="1..600",
    sequences="1..3",
    strided=False,
)


@sparsecheck.adapter(VERTICAL_SLASH, backward=False)
def vertical_slash(case: CaseView) -> Tensor:
    """MInference's Triton kernel, on tensors padded to whole tiles as its own caller pads them."""
    from minference.ops.pit_sparse_flash_attention_v2 import _triton_mixed_sparse_attention

    t, size = case.tensors("bhtd"), case.block_size
    q, k, v = (pad(x, (0, 0, 0, -case.q_len % size)) for x in (t.q, t.k, t.v))
    lengths = q.new_full((case.sequences,), case.q_len, dtype=torch.int32)
    lists = _lists(t.columns, t.diagonals, q.shape[2] // size, size)
    out: Tensor = _triton_mixed_sparse_attention(q, k, v, lengths, *lists, case.scale, size, size)
    return out[:, :, : case.q_len]


# vLLM's kernel has 512 value channels, whole tiles of 16 slots, and a bf16 result.
DSA = Domain(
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


@sparsecheck.adapter(DSA, backward=False, conventions=Conventions(out_of_range="any"))
def dsa(case: CaseView) -> dict[str, Tensor]:
    """SGLang's quantiser, TileLang's indexer, SGLang's top-k and vLLM's sparse MLA."""
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface as attend

    t = case.tensors("thd")
    q_fp8, q_scales = act_quant(t.index_q, case.index_dim)
    k_fp8, k_scales = act_quant(t.index_k, case.index_dim)
    q_scales, k_scales = q_scales[..., 0], k_scales[..., 0]

    counts = t.cu_seqlens.diff()
    starts = t.cu_seqlens_k[:-1].repeat_interleave(counts)
    shifts = (t.cu_seqlens_k - t.cu_seqlens)[1:].repeat_interleave(counts)
    ends = shifts + torch.arange(1, len(t.q) + 1).to(shifts)
    weights = t.index_weights * q_scales
    logits = _logits(q_fp8, k_fp8[:, 0], k_scales[:, 0], weights, starts, ends)
    keys = _best(logits, starts, ends, case.top_k)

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


# It fails on an empty sequence. Under the lowest logits, a block can outrank a forced one.
NSA_FULL = Domain(
    op="nsa-full",
    empty_sequences=False,
    values=tuple(name for name in Domain(op="nsa-full")["values"] if name != "bottomless"),
    head_dim=(16, 32),
    group=16,
    kv_heads="1..2",
    block_size=16,
    top_k="3..5",
    length="1..130",
    sequences="1..3",
    layout=("batched", "packed"),
    strided=False,
)


@sparsecheck.adapter(NSA_FULL, backward=True)
def nsa_full(case: CaseView) -> dict[str, Tensor]:
    """fla's reference, in torch but for its means. Its Triton top-k takes minutes on a CPU."""
    from fla.ops.nsa.naive import naive_nsa

    t = case.tensors("bthd")
    out, indices = naive_nsa(
        *(x.float() for x in (t.q, t.k, t.v, t.g_cmp, t.g_slc)),
        block_counts=case.top_k,
        block_size=case.block_size,
        scale=case.scale,
        cu_seqlens=t.cu_seqlens,
        return_block_indices=True,
    )
    return {"out": out.to(t.q.dtype), "indices": indices}
