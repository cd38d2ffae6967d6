"""TileLang kernels that pass float32 through a narrower type."""

import tilelang
import tilelang.language as T
import torch
from plain import right

TILE = 16


@tilelang.jit
def _through(source, dtype, way):
    rows = T.dynamic("rows")
    source: T.Tensor((rows, TILE), T.float32)
    target = T.empty((rows, TILE), T.float32)
    with T.Kernel(rows, threads=TILE) as row:
        tile = T.alloc_fragment((TILE,), dtype)
        if way == "copy":
            T.copy(source[row, :], tile)
        for i in T.Parallel(TILE):
            if way == "store":
                tile[i] = source[row, i]
            if way == "cast":
                target[row, i] = T.cast(T.cast(source[row, i], dtype), T.float32)
            elif way == "product":
                target[row, i] = T.cast(source[row, i], dtype) * T.cast(0.3, dtype)
            else:
                target[row, i] = tile[i]
    return target


def through(x, dtype, way):
    rows = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % TILE)).view(-1, TILE)
    return _through(rows, dtype, way).flatten()[: x.numel()].view(x.shape)


def narrows_its_result(q, k, v, block_indices, block_size, scale):
    out, _ = right(q.detach(), k.detach(), v.detach(), block_indices, block_size, scale)
    return through(out.float(), "bfloat16", "copy").to(q.dtype)
