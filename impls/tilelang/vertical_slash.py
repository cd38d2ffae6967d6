"""Attention to columns and diagonals, in TileLang."""

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.presets.signatures import VerticalSlashArguments, takes
from sparsecheck.impls.tilelang.compiler import compiled
from sparsecheck.impls.tilelang.operands import config_for, config_for_any_size, operands
from sparsecheck.impls.tilelang.vertical_slash_kernels import plan_kernel, planned_forward_kernel


@takes(VerticalSlashArguments)
def tilelang_vertical_slash(x: VerticalSlashArguments) -> tuple[Tensor, Tensor]:
    q, k, v = operands(x.q.detach(), x.k.detach(), x.v.detach())
    (batch, length, heads, _), (_, _, kv_heads, value_dim) = q.shape, v.shape
    blocks = -(-length // x.block_size)
    out = q.new_empty(batch, length, heads, value_dim)
    lse = q.new_empty(batch, length, heads, dtype=torch.float32)
    if lse.numel():  # TileLang rejects empty tensors
        with torch.cuda.device_of(q):
            compiled(planned_forward_kernel, config_for(q, v))(
                *(
                    q.flatten(0, 1),
                    k.flatten(0, 2),
                    v.flatten(0, 2),
                    _owners(x),
                    *_plans(x, blocks),
                ),
                *(out.flatten(0, 1), lse.flatten(0, 1), x.scale, kv_heads, x.block_size),
            )
    return out.to(x.q.dtype), lse


def _owners(x: VerticalSlashArguments) -> Tensor:
    """[plans, 5]: the sequence's first token, the block's place in it, head, KV head and rows."""
    batch, length, heads, _ = x.q.shape
    axes = (batch * length, length), (heads, 1), (length, x.block_size)
    steps = [torch.arange(0, end, step, device=x.q.device) for end, step in axes]
    origin, head, token = torch.cartesian_prod(*steps).T
    kv, rows = head // (heads // x.k.shape[2]), (length - token).clamp(max=x.block_size)
    return torch.stack([origin, token, head, kv, rows], dim=1).int()


def _plans(x: VerticalSlashArguments, blocks: int) -> list[Tensor]:
    """Starts, Loose and Counts, with a row for each (sequence, head, block of queries)."""
    # The columns are sorted too, so that their order cannot change the rounding.
    diagonals, columns = (
        dense(numbers.flatten(0, 1).int().sort(descending=True).values)
        for numbers in (x.diagonals, x.columns)
    )
    widths = diagonals.shape[1], columns.shape[1], 2
    plans = [columns.new_empty(len(columns) * blocks, width) for width in widths]
    compiled(plan_kernel, config_for_any_size(columns))(
        diagonals, columns, *plans, blocks, x.block_size
    )
    return plans
