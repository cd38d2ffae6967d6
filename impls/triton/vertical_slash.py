"""Vertical-and-slash attention, in Triton. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.signatures import VerticalSlashArguments, takes
from sparsecheck.impls.triton.operands import integers, operands
from sparsecheck.impls.triton.sizes import tile_sizes
from sparsecheck.impls.triton.vertical_slash_kernels import cover_kernel, vertical_slash_kernel

BANDS = 128  # covered by one program


@takes(VerticalSlashArguments)
def triton_vertical_slash(x: VerticalSlashArguments) -> tuple[Tensor, Tensor]:
    q, k, v = operands(x.q, x.k, x.v)
    (batch, length, heads, head_dim), (*_, kv_heads, value_dim) = q.shape, v.shape
    sizes, blocks = tile_sizes(head_dim, value_dim, x.block_size), triton.cdiv(length, x.block_size)
    sizes["ROWS"] = sizes["KEYS"]  # the rows of a tile share one band
    columns, diagonals = integers(x.columns), integers(x.diagonals.sort(descending=True).values)
    out = q.new_empty(batch, length, heads, value_dim)
    lse = q.new_empty(batch, length, heads, dtype=torch.float32)
    if bands := batch * heads * blocks:
        width = diagonals.shape[2]
        starts, counts = diagonals.new_empty(bands, width), diagonals.new_empty(bands)
        with torch.cuda.device_of(q):
            cover_kernel[(triton.cdiv(bands, BANDS),)](
                starts, counts, diagonals, bands, blocks, width, x.block_size, BANDS
            )
            vertical_slash_kernel[(bands, triton.cdiv(x.block_size, sizes["ROWS"]))](
                *(q, k, v, out, lse, starts, counts, columns, float(x.scale)),
                *(kv_heads, heads // kv_heads, length, blocks, columns.shape[2], width),
                **sizes,
                num_stages=2,
            )
    return out.to(x.q.dtype), lse
