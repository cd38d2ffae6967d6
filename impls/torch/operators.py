"""The attention operators, with our signatures. `presets.signatures` has their shapes."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import CuSeqlens, pack, unpack
from sparsecheck.impls.presets.signatures import (
    DecodeArguments,
    DenseArguments,
    MaskedArguments,
    MlaDecodeArguments,
    SparseMlaArguments,
    VerticalSlashArguments,
    takes,
)
from sparsecheck.impls.torch.attention import attention
from sparsecheck.impls.torch.masks import band, flagged_blocks, lines, listed_blocks, listed_keys

OutAndLse = tuple[Tensor, Tensor]


def torch_nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    *,
    block_size: int,
    scale: float | None = None,
    block_counts: Tensor | int | None = None,
    cu_seqlens: CuSeqlens = None,
    causal: bool = True,
) -> OutAndLse:
    """Returns out [B, Tq, Hq, Dv] and LSE [B, Tq, Hq]. Arguments as in `Case.from_nsa`."""
    flat_q, k, v, x = pack(
        q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal
    )
    is_counted = torch.arange(x.indices.shape[2], device=q.device) < x.counts[..., None]
    blocks = listed_blocks(x.indices.where(is_counted, -1).split(x.q_lens or [0]), x.block_size)
    return unpack(*attention(flat_q, k, v, (x.q_lens, x.k_lens), x.scale, blocks, band(causal)), q)


@takes(MaskedArguments)
def torch_mask1d(x: MaskedArguments) -> OutAndLse:
    blocks = flagged_blocks(x.block_mask, x.block_size, step=1)
    return attention(x.q, x.k, x.v, _lengths(x), x.scale, blocks, band(x.causal))


@takes(MaskedArguments)
def torch_mask2d(x: MaskedArguments) -> OutAndLse:
    blocks = flagged_blocks(x.block_mask, x.block_size, step=x.block_size)
    return attention(x.q, x.k, x.v, _lengths(x), x.scale, blocks, band(x.causal))


@takes(DenseArguments)
def torch_dense(x: DenseArguments) -> OutAndLse:
    window = band(x.causal, x.window, x.lookahead)
    return attention(x.q, x.k, x.v, _lengths(x), x.scale, window, sinks=x.sinks)


@takes(SparseMlaArguments)
def torch_sparse_mla(x: SparseMlaArguments) -> OutAndLse:
    lengths, kv = _lengths(x), x.kv.float()  # so that both shares of dkv are summed in float32
    keys = listed_keys(x.indices.split(lengths[0]))
    return attention(x.q, kv, kv[..., : x.value_dim], lengths, x.scale, keys, band(x.causal))


@takes(VerticalSlashArguments)
def torch_vertical_slash(x: VerticalSlashArguments) -> OutAndLse:
    lengths, pattern = [x.q.shape[1]] * len(x.q), lines(x.columns, x.diagonals, x.block_size)
    q, k, v = (tensor.flatten(0, 1) for tensor in (x.q, x.k, x.v))
    return unpack(*attention(q, k, v, (lengths, lengths), x.scale, pattern, band(True)), x.q)


@takes(DecodeArguments)
def torch_decode(x: DecodeArguments) -> OutAndLse:
    (k, origins), (v, _) = _live_keys(x.k_cache, x), _live_keys(x.v_cache, x)
    if x.is_mask:
        blocks = flagged_blocks(x.selection[:, :, None], x.block_size, 1, origins)
    else:
        blocks = listed_blocks(x.selection.split(1), x.block_size, origins)
    return attention(x.q, k, v, ([1] * len(x.q), x.cache_seqlens.tolist()), x.scale, blocks)


@takes(MlaDecodeArguments)
def torch_mla_decode(x: MlaDecodeArguments) -> OutAndLse:
    (kv, _), lengths = _live_keys(x.kv_cache, x), ([1] * len(x.q), x.cache_seqlens.tolist())
    return attention(x.q, kv, kv[..., : x.value_dim], lengths, x.scale)


def _lengths(
    x: MaskedArguments | DenseArguments | SparseMlaArguments,
) -> tuple[list[int], list[int]]:
    return x.cu_seqlens_q.diff().tolist(), x.cu_seqlens_k.diff().tolist()


def _live_keys(cache: Tensor, x: DecodeArguments | MlaDecodeArguments) -> tuple[Tensor, list[int]]:
    """[key tokens, Hkv, channels], and the place of each sequence's first key."""
    parts, origins = [], []
    for number, length in enumerate(x.cache_seqlens.tolist()):
        pages = number if x.block_table is None else x.block_table[number].long()
        own = cache[pages].flatten(0, -3)
        origins.append(len(own) - length if x.left_padded else 0)
        parts.append(own[origins[-1] :][:length])
    return torch.cat(parts), origins
