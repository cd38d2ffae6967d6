"""Make tensors ready for a Triton kernel, wherever it is to run."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor

from sparsecheck.impls.emulation.provenance import (
    INTERPRETER,
    compiles_only,
    note_emulator,
    note_fallback,
)
from sparsecheck.impls.emulation.triton_interpreter import allow_run_time_ranges
from sparsecheck.impls.presets.packed import dense, require_tileable
from sparsecheck.impls.triton.sizes import padded
from sparsecheck.impls.triton.tiles import ALIGNED, load_vectors
from sparsecheck.spec.errors import UnavailableError

_INTERPRETED = not any(isinstance(f, triton.JITFunction) for f in (load_vectors, tl.max))


def operands(*tensors: Tensor) -> list[Tensor]:
    """q first and v last. They come back contiguous, and as float32 where that stands in."""
    require_tileable(tensors[0], tensors[-1])
    return runnable(*tensors)


def runnable(*tensors: Tensor) -> list[Tensor]:
    """As `operands`, for kernels with limits of their own. All have the first one's dtype."""
    q = tensors[0]
    if _INTERPRETED:
        allow_run_time_ranges()
        note_emulator(INTERPRETER)
        if q.dtype is torch.bfloat16:
            note_fallback(INTERPRETER)
            return [dense(tensor.float()) for tensor in tensors]
    elif not (q.is_cuda or compiles_only()):
        raise UnavailableError("CPU tensors need TRITON_INTERPRET=1 before Triton is imported")
    return [dense(tensor) for tensor in tensors]


def by_tiles(x: Tensor, tokens: int) -> Any:
    """x: [tokens, heads, channels], as `load_tokens` takes it."""
    if x.shape[2] % ALIGNED.value:
        return x
    x = x if len(x) else x.new_empty(1, *x.shape[1:])  # a descriptor needs an address
    return create_ragged_descriptor(x.transpose(0, 1), [1, tokens, padded(x.shape[2])], 1)


def integers(tensor: Tensor) -> Tensor:
    """Contiguous int32. A pad such as 2**32 must not wrap round to a live id."""
    if tensor.dtype is not torch.int32:
        tensor = tensor.long().clamp(-1, 2**31 - 1).int()
    return dense(tensor)
