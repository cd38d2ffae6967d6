"""Adapters for a fifth public kernel of the attention operators, and a sixth of some.

    PYTHONPATH=KERNELS sparsecheck check ci/seeded/fourth_adapters.py:dense

docs/measurements.md says how to fill KERNELS. The sizes are small, for a CPU.
"""

# mypy: disable-error-code="import-not-found"

import math
from itertools import product
from unittest.mock import patch

import torch
from adapters import _tiles
from third_adapters import _listed, _rows
from torch import Tensor
from torch.nn.functional import pad

import sparsecheck
from sparsecheck import CaseView, Conventions, Domain


def _values_without(*names: str) -> tuple[str, ...]:
    return tuple(name for name in Domain()["values"] if name not in names)


def _packed_slots(case: CaseView) -> Tensor:
    """The packed keys as a cache: where each of a sequence's lies."""
    offsets = case.tensors("thd").cu_seqlens_k
    assert offsets is not None
    return offsets[:-1, None] + torch.arange(case.k_len).to(offsets)


def _paged_slots(case: CaseView) -> Tensor:
    """Where each of a sequence's keys lies, once the pages are joined."""
    t = case.tensors("thd")
    assert t.block_table is not None
    size = t.k.shape[1]
    return (t.block_table[..., None] * size + torch.arange(size).to(t.block_table)).flatten(1)


def _unpacked(x: Tensor, cu_seqlens: Tensor, capacity: int) -> Tensor:
    """One row for each sequence, with zeros after its end."""
    rows = x.new_zeros(len(cu_seqlens) - 1, capacity, *x.shape[1:])
    rows[_rows(cu_seqlens)] = x
    return rows


NSA = Domain(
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


@sparsecheck.adapter(NSA, backward=False)
def nsa(case: CaseView) -> Tensor:
    """SGLang's prefill for MiniMax's sparse attention."""
    from sglang.kernels.ops.attention.minimax_sparse.prefill import topk_sparse

    t = case.tensors("thd")
    assert t.block_indices is not None
    assert t.cu_seqlens is not None
    assert t.cu_seqlens_k is not None
    lengths = t.cu_seqlens_k.diff()
    out: Tensor = topk_sparse.flash_prefill_with_gqa_share_sparse(
        *(t.q, t.k, t.v, None, _packed_slots(case), torch.arange(case.sequences).to(lengths)),
        *(t.block_indices.transpose(0, 1), 1, case.block_size),
        *(t.cu_seqlens.clone(), lengths, lengths - t.cu_seqlens.diff(), case.q_len, case.scale),
    )
    return out


# The kernel has 192 channels, blocks of 8 keys, and at most 16 heads in a group.
MASK1D = Domain(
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


@sparsecheck.adapter(MASK1D, backward=False)
def mask1d(case: CaseView) -> Tensor:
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


# The kernel casts its result to bf16.
MASK2D = Domain(
    op="mask2d",
    layout="batched",
    dtype="bf16",
    head_dim=(16, 32),
    value_dim="same",
    block_size=(32, 64),
    group="1..3",
    kv_heads="1..2",
    length="1..260",
    sequences="1..2",
)


@sparsecheck.adapter(MASK2D, backward=False, conventions=Conventions(empty_out="any"))
def mask2d(case: CaseView) -> Tensor:
    """FlexPrefill's, as MInference has it. It is launched here: its wrapper takes only bf16."""
    from minference.modules import flexprefill

    t, size = case.tensors("bthd"), case.block_size
    assert t.block_mask is not None
    blocks, out = t.block_mask.shape[3], t.q.new_empty(t.q.shape)
    ids = torch.arange(blocks * blocks, device=case.device)  # one list has all of a head's tiles
    tiles = ids.where(t.block_mask.tril().flatten(2), blocks * (blocks + 1)).sort().values
    tensors = t.q, t.k, t.v, out, tiles, flexprefill.triton_column_count_cumsum(tiles, blocks)
    flexprefill.block_wise_prefill_attention_kernel[case.sequences, case.heads, blocks](
        *(*tensors, case.sequences, case.heads, case.kv_heads, case.group, case.q_len, case.k_len),
        *(case.head_dim, blocks, 0, case.scale * math.log2(math.e), False),
        *(stride for x in tensors for stride in x.stride()),
        BLOCK_SIZE_Q=size,
        BLOCK_SIZE_K=size,
    )
    return out


# Every size is compiled in.
MASK2D_6 = Domain(
    op="mask2d",
    layout="batched",
    dtype="fp16",
    scale="default",
    head_dim=64,
    value_dim="same",
    block_size=64,
    group=1,
    kv_heads=2,
    length=(40, 128, 200, 321),
    sequences=2,
    strided=False,
    static="length",
)


@sparsecheck.adapter(MASK2D_6, backward=False, conventions=Conventions(empty_out="any"))
def mask2d_6(case: CaseView) -> Tensor:
    """TileLang's example for SeerAttention."""
    from examples.seer_attention.block_sparse_attn_tilelang import blocksparse_flashattn

    t = case.tensors("bhtd")
    assert t.block_mask is not None
    sizes = *t.q.shape[:3], *t.k.shape[2:], t.block_mask.shape[3]
    out: Tensor = blocksparse_flashattn(*sizes, case.causal)(t.q, t.k, t.v, t.block_mask.char())
    return out


_EXACT_SCALE = math.log(2) / 2
DENSE = Domain(
    op="dense",
    layout="batched",
    values=_values_without("bottomless"),  # the lowest logits fall below its finite mask
    scale=("default", "positive", _EXACT_SCALE),
    causal=(True, False),
    window="none",
    lookahead="none",
    sinks="none",
    head_dim=(32, 64),
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    length="1..270",
    sequences="1..2",
    strided=False,
)
# The backward is always causal, and reads dO past the end of a ragged tile. It rounds
# k * scale * log2(e), which the forward does not, so it is right only where that is exact.
DENSE_BACKWARD = Domain(op="dense", causal=True, length=(128, 256), scale=_EXACT_SCALE)


@sparsecheck.adapter(DENSE, backward=DENSE_BACKWARD)
def dense(case: CaseView) -> Tensor:
    """FlagGems' replacement for `scaled_dot_product_attention`."""
    from flag_gems.ops.attention import scaled_dot_product_attention

    t = case.tensors("bhtd")
    out: Tensor = scaled_dot_product_attention(
        t.q, t.k, t.v, is_causal=case.causal, scale=case.scale, enable_gqa=True
    )
    return out


DECODE = Domain(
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


@sparsecheck.adapter(DECODE, backward=False, conventions=Conventions(empty_out="any"))
def decode(case: CaseView) -> Tensor:
    """SGLang's decoding for MiniMax's sparse attention, which chooses its own splits."""
    from sglang.kernels.ops.attention.minimax_sparse.decode import topk_sparse

    t = case.tensors("thd")
    assert t.block_indices is not None
    out: Tensor = topk_sparse.flash_decode_with_gqa_share_sparse(
        *(t.q, None, t.k.flatten(0, 1), t.v.flatten(0, 1), _paged_slots(case), t.cache_seqlens),
        torch.arange(case.sequences, device=case.device),
        *(case.block_size, t.block_indices.transpose(0, 1), case.scale),
        page_size=t.k.shape[1],
        k_scale=None if t.k_scale is None else t.k_scale.item(),
        v_scale=None if t.v_scale is None else t.v_scale.item(),
    )
    return out


ATTENTION = Domain(
    op="attention",
    layout="packed",
    queries="same,fewer,one",
    causal=(True, False),
    window="none,7,100",
    softcap="none,30",
    sinks="all",
    head_dim=(32, 48),
    value_dim=(24, 32),
    group="1..3",
    kv_heads="1..2",
    length="1..300",
    sequences="1..3",
)


@sparsecheck.adapter(ATTENTION, backward=False)
def attention(case: CaseView) -> Tensor:
    """LMDeploy's prefill."""
    from lmdeploy.pytorch.kernels.cuda.flashattention import flash_attn_varlen_func

    t = case.tensors("thd")
    out: Tensor = flash_attn_varlen_func(
        *(t.q, t.k, t.v, t.cu_seqlens, t.cu_seqlens_k, case.q_len, case.k_len, case.scale),
        causal=case.causal,
        window_size=case.window and case.window - 1,
        softcap=case.softcap,
        sinks=t.sinks,
        kv_layout="shd",
    )
    return out


ATTENTION_6 = Domain(
    op="attention",
    layout="packed",
    cache="paged",
    page_size=(16, 32),
    queries="one",
    empty_sequences=False,  # a request has a token
    splits=(4, 8),
    window="none,7,100",
    softcap="none,30",
    alibi="none,heads",
    head_dim=(32, 48),
    value_dim=(24, 32),
    group="1..17",
    kv_heads="1..2",
    length="1..300",
    sequences="1..2",
)


@sparsecheck.adapter(ATTENTION_6, backward=False)
def attention_6(case: CaseView) -> Tensor:
    """LMDeploy's paged decoding. It would choose up to 128 splits, to fill a GPU."""
    from lmdeploy.pytorch.kernels.cuda import pagedattention

    t = case.tensors("thd")
    with patch.object(pagedattention, "_get_split_k", return_value=case.splits):
        out: Tensor = pagedattention.flash_attn_with_kvcache(
            *(t.q, t.k, t.v, t.cache_seqlens, t.block_table),
            softmax_scale=case.scale,
            window_size=case.window and case.window - 1,
            softcap=case.softcap,
            alibi_slopes=t.alibi_slopes,
        )
    return out


VERTICAL_SLASH = Domain(
    op="vertical-slash",
    head_dim=(32, 64),
    value_dim="same",
    group="1..2",
    kv_heads="1..2",
    length="1..400",
    sequences="1..2",
    strided=False,
)


@sparsecheck.adapter(VERTICAL_SLASH, backward=False)
def vertical_slash(case: CaseView) -> tuple[Tensor, Tensor]:
    """MTraining's kernel. Its tiles are aligned, so the keys of a partial one go as columns."""
    from minference.ops import pit_sparse_flash_attention_v3 as module

    t, size = case.tensors("bthd"), case.block_size
    assert t.columns is not None
    assert t.diagonals is not None
    q, k, v = (pad(x, (0, 0, 0, 0, 0, -case.q_len % size)) for x in (t.q, t.k, t.v))
    shape = case.sequences, case.heads, q.shape[1] // size
    mask = q.new_zeros(*shape, q.shape[1], dtype=torch.bool)
    for at in product(*map(range, shape)):
        end = (at[2] + 1) * size
        mask[at][t.columns[at[:2]].long()] = True
        for first in _tiles(t.diagonals[at[:2]].tolist(), end, size):
            mask[at][first : first + size] = True
        mask[at][end:] = False
    whole = mask.view(*shape, -1, size).all(dim=4)
    keys, counts = _listed(mask & ~whole.repeat_interleave(size, dim=3))
    lists = keys.int(), pad(counts[..., None], (1, 0)), *module.convert_blockmask(whole, size, size)
    out, lse = module.block_bar_attn_fwd(q, k, v, None, None, case.scale, *lists, size)
    return out[:, : case.q_len], lse.mT[:, : case.q_len]
