"""Make tensors ready for a Triton kernel, wherever it is to run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsecheck.impls.emulation.provenance import (
    INTERPRETER,
    compiles_only,
    note_emulator,
    note_stand_in,
)
from sparsecheck.impls.emulation.triton_interpreter import allow_run_time_ranges
from sparsecheck.impls.packed import dense, require_tileable
from sparsecheck.impls.triton.tiles import load_vectors
from sparsecheck.spec.errors import UnavailableError

_INTERPRETED = not any(isinstance(f, triton.JITFunction) for f in (load_vectors, tl.max))


def operands(*tensors: Tensor) -> list[Tensor]:
    """q first and v last. They come back contiguous, and as float32 where that stands in."""
    q = tensors[0]
    require_tileable(q, tensors[-1])
    if _INTERPRETED:
        allow_run_time_ranges()
        note_emulator(INTERPRETER)
        if q.dtype is torch.bfloat16:
            note_stand_in(INTERPRETER)
            return [dense(tensor.float()) for tensor in tensors]
    elif not (q.is_cuda or compiles_only()):
        raise UnavailableError("CPU tensors need TRITON_INTERPRET=1 before Triton is imported")
    return [dense(tensor) for tensor in tensors]
