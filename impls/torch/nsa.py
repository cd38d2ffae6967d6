"""NSA's selected attention, with the signature that all three implementations export."""

from torch import Tensor

from sparsecheck.impls.presets.packed import CuSeqlens, pack, unpack
from sparsecheck.impls.torch.general import torch_attention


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
    *operands, x = pack(q, k, v, block_indices, block_size, scale, block_counts, cu_seqlens, causal)
    lists = {"block_size": x.block_size, "block_indices": x.indices, "block_counts": x.counts}
    out, lse = torch_attention(*operands, x.q_starts, x.scale, x.k_starts, causal=causal, **lists)
    return unpack(out, lse, q)
