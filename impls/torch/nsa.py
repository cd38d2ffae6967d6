"""Attention over the blocks that index lists name."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import CuSeqlens, Packed, pack, unpack
from sparsecheck.impls.torch.attention import attend, require_room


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
) -> tuple[Tensor, Tensor]:
    """Returns out [B, Tq, Hq, Dv] and LSE [B, Tq, Hq]. Arguments as in `Case.from_nsa`."""
    flat_q, flat_k, flat_v, packed = pack(
        q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal
    )
    if not packed.q_lens:  # torch.cat rejects an empty batch
        packed = replace(packed, q_lens=(0,), k_lens=(0,))
    require_room(q, packed.q_lens, packed.k_lens)
    outs, lses = [], []
    for queries, keys, values, indices, counts in zip(
        flat_q.float().split(packed.q_lens),
        flat_k.float().split(packed.k_lens),
        flat_v.float().split(packed.k_lens),
        packed.indices.split(packed.q_lens),
        packed.counts.split(packed.q_lens),
        strict=True,
    ):
        mask = _mask(indices, counts, len(keys), packed)
        out, lse = attend(queries, keys, values, mask, packed.scale)
        outs.append(out)
        lses.append(lse)
    return unpack(torch.cat(outs), torch.cat(lses), q)


def _mask(indices: Tensor, counts: Tensor, k_len: int, packed: Packed) -> Tensor:
    """indices: [Tq, Hkv, width]; counts: [Tq, Hkv]. Returns [Tq, Hkv, Tk]."""
    q_len, _, width = indices.shape
    keys = torch.arange(k_len, device=indices.device)
    mask = indices.new_zeros(*counts.shape, k_len, dtype=torch.bool)
    for slot in range(width):
        names_key = indices[..., slot, None] == keys // packed.block_size
        mask |= names_key & (slot < counts[..., None])
    if packed.causal:
        mask &= mask.new_ones(q_len, k_len).tril(k_len - q_len)[:, None]
    return mask
