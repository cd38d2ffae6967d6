"""Make tensors ready for a TileLang kernel, wherever it is to run."""

import torch
from torch import Tensor

from sparsecheck.impls.emulation.provenance import (
    CPU_TARGET,
    compiles_only,
    note_emulator,
    note_stand_in,
)
from sparsecheck.impls.packed import dense, require_tileable
from sparsecheck.impls.tilelang.config import Config


def operands(*tensors: Tensor) -> list[Tensor]:
    """q first and v last. They come back contiguous, and as float32 where that stands in."""
    q = tensors[0]
    require_tileable(q, tensors[-1])
    if not _is_for_gpu(q):
        note_emulator(CPU_TARGET)
        if q.dtype is torch.bfloat16:
            note_stand_in(CPU_TARGET)
            return [dense(tensor.float()) for tensor in tensors]
    return [dense(tensor) for tensor in tensors]


def config_for(q: Tensor, v: Tensor, block_size: int, query_block: int = 1) -> Config:
    dtype = str(q.dtype).removeprefix("torch.")
    return Config(dtype, q.shape[-1], v.shape[-1], block_size, _is_for_gpu(q), query_block)


def spans_of(cu_seqlens: Tensor) -> Tensor:
    """[sequences, 2]: each one's first token and length."""
    return torch.stack([cu_seqlens[:-1], cu_seqlens.diff()], dim=1)


def _is_for_gpu(q: Tensor) -> bool:
    return q.is_cuda or compiles_only()
