"""A user's Triton code, which knows nothing of running without a GPU."""

import torch
import triton
import triton.language as tl
from plain import right


@triton.autotune([triton.Config({"TILE": size}) for size in (1024, 4096)], key=[])
@triton.jit
def _double(source, target, size, TILE: tl.constexpr):
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(source + offsets, mask=offsets < size)
    tl.store(target + offsets, values + values, mask=offsets < size)


def doubles_q_in_triton(q, k, v, block_indices, block_size, scale):
    doubled = torch.empty_like(q)
    _double[lambda meta: (triton.cdiv(q.numel(), meta["TILE"]),)](q, doubled, q.numel())
    return right(doubled, k.detach(), v.detach(), block_indices, block_size, scale / 2)


@triton.jit
def _copy_unmasked(source, target, size):
    offsets = tl.arange(0, 1024)
    values = tl.load(source + offsets, volatile=True)  # or the compiler may drop what is unused
    tl.store(target + offsets, values, mask=offsets < size)


def reads_past_q(q, k, v, block_indices, block_size, scale):
    copy = torch.empty_like(q)
    _copy_unmasked[(1,)](q, copy, q.numel())
    return right(copy, k, v, block_indices, block_size, scale)
