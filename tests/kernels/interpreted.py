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


@triton.jit
def _copy_in_idioms(source, target, size, TILE: tl.constexpr):
    """An interpreter that misreads `and` or `or` leaves half of each tile out."""
    for start in range(0, size, TILE):
        lanes = tl.arange(0, TILE)
        offsets = start.to(tl.int64) + lanes
        is_inside = (lanes % 2 == 0 or lanes % 2 == 1) & (offsets < size and lanes >= 0)
        quarters = tl.full([16, 16], 0.25, tl.float32).to(tl.bfloat16)
        one = tl.dot(quarters, quarters)
        tl.store(target + offsets, tl.load(source + offsets, is_inside) * tl.max(one), is_inside)


def copies_q_in_idioms(q, k, v, block_indices, block_size, scale):
    copy = torch.empty_like(q)
    _copy_in_idioms[(1,)](q, copy, q.numel(), 1024)
    return right(copy, k.detach(), v.detach(), block_indices, block_size, scale)
