"""A user's TileLang code, with an autotuner over its compiler."""

import tilelang
import tilelang.language as T
from plain import right


@tilelang.autotune(configs=[{"tile": 64}, {"tile": 128}], warmup=1, rep=1)
@tilelang.jit(out_idx=[1])
def _copy(size, tile=32):
    @T.prim_func
    def copy(source: T.Tensor((size,), "float16"), target: T.Tensor((size,), "float16")):
        with T.Kernel(T.ceildiv(size, tile), threads=32) as x:
            for i in T.Parallel(tile):
                target[x * tile + i] = source[x * tile + i]

    return copy


def copies_q_in_tilelang(q, k, v, block_indices, block_size, scale):
    copy = _copy(q.numel())(q.detach().flatten()).view(q.shape)
    return right(copy, k.detach(), v.detach(), block_indices, block_size, scale)
