"""The arguments of our autograd functions, checked and flattened to one layout.

This is bookkeeping only: what a query sees is decided inside each implementation.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsecheck.spec.axes import read_shapes
from sparsecheck.spec.errors import invalid, require_flag, require_integer, require_scale
from sparsecheck.spec.precision import canonical_dtype

MAX_CHANNELS = 256
CuSeqlens = Tensor | tuple[Tensor, Tensor] | None
_ALIGNMENT = 16  # bytes in a vector load


@dataclass(frozen=True)
class Packed:
    """Everything but q, k and v. All tensors are contiguous int32 on q's device."""

    indices: Tensor  # [query tokens, Hkv, width]
    counts: Tensor  # [query tokens, Hkv], at most the width
    q_starts: Tensor  # [sequences + 1]
    k_starts: Tensor  # [sequences + 1]
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]
    block_size: int
    scale: float
    causal: bool

    @property
    def most_blocks(self) -> int:
        return -(-max(self.k_lens, default=0) // self.block_size)

    def sequence_of_token(self) -> Tensor:
        """[query tokens]"""
        tokens = torch.arange(len(self.indices), dtype=torch.int32, device=self.indices.device)
        return torch.bucketize(tokens, self.q_starts[1:], right=True, out_int32=True)


def pack(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    scale: float | None,
    block_counts: Tensor | int | None,
    cu_seqlens: CuSeqlens,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Packed]:
    """q, k and v as [tokens, heads, channels], and the rest. Shapes as in `Case.from_nsa`."""
    given = {"q": q, "k": k, "v": v, "block_indices": block_indices}
    optional = {"block_counts": block_counts, "cu_seqlens": cu_seqlens}
    _, q_lens, k_lens = read_shapes(
        "nsa", given | {n: x for n, x in optional.items() if x is not None}
    )
    canonical_dtype(q.dtype, "q.dtype")
    require_flag("causal", causal)
    for name, tensor in (*given.items(), ("block_counts", block_counts)):
        if isinstance(tensor, Tensor) and tensor.device != q.device:
            raise invalid(f"{name}.device", str(tensor.device), f"q's device, {q.device}")

    def starts(lengths: tuple[int, ...]) -> Tensor:
        offsets = list(itertools.accumulate(lengths, initial=0))
        # A blocking copy would wait for every kernel launched before it.
        return torch.tensor(offsets, dtype=torch.int32).to(q.device, non_blocking=True)

    indices = block_indices.flatten(0, -3)
    if indices.dtype is not torch.int32:  # a pad such as 2**32 must not wrap round to a live id
        indices = indices.long().clamp(-1, 2**31 - 1)
    width = indices.shape[-1]
    if isinstance(block_counts, Tensor):
        counts = block_counts.flatten(0, -2).long().clamp(0, width)
    else:
        count = width if block_counts is None else require_integer("block_counts", block_counts, 0)
        counts = indices.new_full(indices.shape[:2], min(width, count))
    packed = Packed(
        indices=dense(indices.int()),
        counts=dense(counts.int()),
        q_starts=starts(q_lens),
        k_starts=starts(k_lens),
        q_lens=q_lens,
        k_lens=k_lens,
        block_size=require_integer("block_size", block_size, 1),
        scale=q.shape[-1] ** -0.5 if scale is None else require_scale(scale),
        causal=causal,
    )
    return dense(q.flatten(0, -3)), dense(k.flatten(0, -3)), dense(v.flatten(0, -3)), packed


def unpack(out: Tensor, lse: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Give results the leading axes and dtype of the caller's q."""
    return out.to(q.dtype).reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned for vector loads."""
    tensor = tensor.contiguous()
    if 1 in tensor.shape:  # such an axis may keep any stride, which TileLang 0.1.8 rejects
        tensor = tensor.view(-1).view(tensor.shape)
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def require_tileable(q: Tensor, v: Tensor) -> None:
    if q.dtype is torch.float32:
        raise NotImplementedError("q.dtype is float32; expected float16 or bfloat16")
    for name, tensor in (("q", q), ("v", v)):
        if tensor.shape[-1] > MAX_CHANNELS:
            raise NotImplementedError(
                f"{name}.shape[-1] is {tensor.shape[-1]}; expected at most {MAX_CHANNELS}"
            )
