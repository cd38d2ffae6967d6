"""TileLang's eager style, and what else its CPU target lacks."""

import tilelang
import tilelang.language as T
import torch
from plain import right


@tilelang.autotune(configs=[{"tile": 7}, {"tile": 8}])
@tilelang.jit
def _scale(source, factor, tile=1):
    assert tile % 8 == 0
    size = T.const("size")
    source: T.Tensor((size,), T.bfloat16)
    target = T.empty((size,), T.bfloat16)
    with T.Kernel(T.ceildiv(size, tile), threads=32) as x:
        column = T.alloc_shared((tile, 1), T.float16)
        factors = T.alloc_fragment((tile,), T.float32)
        T.use_swizzle(10)
        T.fill(column, factor)
        T.reduce_max(column, factors, dim=1)
        for i in T.Parallel(tile):
            target[x * tile + i] = source[x * tile + i] * factors[i]
    return target


def eager(q, k, v, block_indices, block_size, scale, factor=2):
    doubled = _scale(q.detach().flatten(), factor).view(q.shape)
    return right(doubled, k.detach(), v.detach(), block_indices, block_size, scale / 2)


def eager_and_wrong(q, k, v, block_indices, block_size, scale):
    return eager(q, k, v, block_indices, block_size, scale, factor=3)


@tilelang.jit
def _clear(target):
    target: T.Tensor((32,), T.bfloat16)
    with T.Kernel(1, threads=32):
        T.clear(target)


def passes_another_shape(q, k, v, block_indices, block_size, scale):
    _clear.compile(q.new_empty(32))(q.new_empty(16))


@tilelang.jit
def _number_threads(target):
    target: T.Tensor((32,), T.int32)
    with T.Kernel(1, threads=32):
        thread = T.get_thread_binding()
        target[thread] = thread


def uses_single_threads(q, k, v, block_indices, block_size, scale):
    _number_threads(torch.empty(32, dtype=torch.int32))


@tilelang.jit
def _fill(target):
    target: T.Tensor((32,), T.float32)
    with T.Kernel(1, threads=32):
        short = T.alloc_fragment((2,), T.float32)
        for i in T.Parallel(32):
            short[i] = 1
        for i in T.Parallel(32):
            target[i] = short[i]


def declares_a_short_fragment(q, k, v, block_indices, block_size, scale):
    _fill(torch.empty(32))
