"""Selected-block attention as dense masked attention, in float32, through autograd."""

import operator
from dataclasses import replace

import torch
from torch import Tensor

from sparsecheck.impls.packed import CuSeqlens, Packed, pack, unpack
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.memory import memory_shortfall

_BYTES_EACH = 16  # four float32 matrices over every query, key and head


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
    pairs = sum(map(operator.mul, packed.q_lens, packed.k_lens)) * q.shape[-2]
    if not q.is_cuda and (shortfall := memory_shortfall("dense attention", _BYTES_EACH * pairs)):
        raise UnavailableError(shortfall)  # or the system would kill it, which looks like a crash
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
        out, lse = _attend(queries, keys, values, mask, packed.scale)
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


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One sequence. q: [Tq, Hq, D]; k: [Tk, Hkv, D]; v: [Tk, Hkv, Dv]; mask: [Tq, Hkv, Tk]."""
    # A zero weight would not stop the NaN that an unselected block may hold.
    unused = ~mask.any(dim=0).T[..., None]
    k, v = k.masked_fill(unused, 0.0), v.masked_fill(unused, 0.0)

    logits = scale * torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (k.shape[1], -1)), k)
    mask = mask[:, :, None]
    empty = ~mask.any(dim=-1, keepdim=True)
    # An empty row gets harmless logits, since a softmax over only -inf has NaN gradients.
    logits = logits.masked_fill(~mask, -torch.inf).masked_fill(empty, 0.0)
    out = torch.einsum("ihgj,jhd->ihgd", logits.softmax(dim=-1).masked_fill(empty, 0.0), v)
    lse = logits.logsumexp(dim=-1).masked_fill(empty[..., 0], -torch.inf)
    return out.flatten(1, 2), lse.flatten(1, 2)
