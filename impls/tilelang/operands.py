"""Make tensors ready for a TileLang kernel, wherever it is to run."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsecheck.impls.emulation.provenance import (
    CPU_TARGET,
    compiles_only,
    note_emulator,
    note_fallback,
)
from sparsecheck.impls.presets.packed import dense, require_tileable
from sparsecheck.impls.presets.tuning import Choices, Tuning
from sparsecheck.impls.tilelang.config import ROWS, TILE, Config

_NOT_ON_THE_CPU = torch.bfloat16, torch.float8_e4m3fn


def operands(*tensors: Tensor) -> list[Tensor]:
    """q first and v last. They come back contiguous, and as float32 where that stands in."""
    require_tileable(tensors[0], tensors[-1])
    return unchecked_operands(*tensors)


def unchecked_operands(*tensors: Tensor) -> list[Tensor]:
    """Likewise, for kernels with other limits than attention's."""
    if not _is_for_gpu(tensors[0]):
        note_emulator(CPU_TARGET)
        if tensors[0].dtype in _NOT_ON_THE_CPU:
            note_fallback(CPU_TARGET)
            return [dense(tensor.float()) for tensor in tensors]
    return [dense(tensor) for tensor in tensors]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def config_for(q: Tensor, v: Tensor, block_size: int = TILE, query_block: int = 1) -> Config:
    return Config(dtype_name(q), q.shape[-1], v.shape[-1], block_size, _is_for_gpu(q), query_block)


def tuned(config: Config, choices: Choices, *, ends_with_blocks: bool = False) -> Config:
    """`ends_with_blocks`: no sequence but the last ends inside a block.

    Only then can specialised warps use Hopper's copy engine, which stops only at a tensor's end.
    """
    config, (d_tile, dv_tile, keys) = replace(config, tuning=Tuning(**choices)), config.wide_tiles
    fits = (config.head_dim, config.value_dim, config.block_size % keys) == (d_tile, dv_tile, 0)
    is_a_warp_group = (keys, config.threads(128)) == (ROWS, 128)
    is_copied = config.specializes and fits and is_a_warp_group and ends_with_blocks
    return replace(config, whole_tiles=is_copied)


def config_for_any_size(tensor: Tensor) -> Config:
    """For a kernel that only a dtype specialises."""
    return replace(config_for(tensor, tensor), head_dim=0, value_dim=0)


def spans_of(cu_seqlens: Tensor) -> Tensor:
    """[sequences, 2]: each one's first token and length."""
    return torch.stack([cu_seqlens[:-1], cu_seqlens.diff()], dim=1)


def _is_for_gpu(q: Tensor) -> bool:
    return q.is_cuda or compiles_only()
