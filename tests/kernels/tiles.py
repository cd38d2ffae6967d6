"""Matrix products that any CPU emulation takes, and that Hopper takes only from 16 rows up."""

import functools

import torch
import triton
import triton.language as tl

import sparsecheck


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def _square(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tile = tl.load(source + offsets)
    tl.store(target + offsets, tl.dot(tile, tile))


def _in_triton(size, case):
    q = case.tensors("bthd").q
    out = torch.empty_like(q)
    _square[(1,)](q, out, size)
    return out


def _in_tilelang(size, case):
    import tilelang
    import tilelang.language as T

    @tilelang.jit(out_idx=[-1])
    def build():
        rows = T.dynamic("rows")

        @T.prim_func
        def square(Q: T.Tensor((rows, 16), "float16"), Out: T.Tensor((rows, 16), "float16")):
            with T.Kernel(1, threads=32):
                tile = T.alloc_shared((size, 16), "float16")
                product = T.alloc_fragment((size, size), "float32")
                T.copy(Q[:size, :], tile)
                T.clear(product)
                T.gemm(tile, tile, product, transpose_B=True)
                T.copy(product, Out[:size, :size])

        return square

    q = case.tensors("bthd").q
    return build()(q.view(-1, 16)).view(q.shape)


triton_dot_of_16 = sparsecheck.adapter(functools.partial(_in_triton, 16))
triton_dot_of_4 = sparsecheck.adapter(functools.partial(_in_triton, 4))
tilelang_gemm_of_16 = sparsecheck.adapter(functools.partial(_in_tilelang, 16))
tilelang_gemm_of_4 = sparsecheck.adapter(functools.partial(_in_tilelang, 4))
no_kernel = sparsecheck.adapter(lambda case: case.tensors("bthd").q)
