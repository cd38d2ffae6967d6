"""Compile the Triton kernels for Hopper without a GPU. The interpreter must be off."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparsecheck.impls.triton.backward import key_gradient_kernel, query_gradient_kernel
from sparsecheck.impls.triton.forward import forward_kernel
from sparsecheck.impls.triton.function import tile_sizes
from sparsecheck.impls.triton.tiles import DYNAMIC

_TYPES = {
    **dict.fromkeys(DYNAMIC, "i32"),
    **dict.fromkeys(("Indices", "Counts", "QStarts", "KStarts", "ReaderStarts"), "*i32"),
    **dict.fromkeys(("Lse", "Delta"), "*fp32"),
    "Readers": "*i64",
    "scale": "fp32",
}


def compile_for_hopper(dtype: str, head_dim: int, value_dim: int, block_size: int) -> list[str]:
    """Build each kernel's sm_90a cubin, and return its PTX."""
    sizes = {**tile_sizes(head_dim, value_dim, block_size), "SLOTS": 16}
    values = {"float16": "*fp16", "bfloat16": "*bf16"}[dtype]
    listings = []
    for kernel in (forward_kernel, query_gradient_kernel, key_gradient_kernel):
        names = kernel.arg_names
        types = {name: "constexpr" if name in sizes else _TYPES.get(name, values) for name in names}
        constants = {name: sizes[name] for name in names if name in sizes}
        aligned = {
            (position,): [["tt.divisibility", 16]]
            for position, name in enumerate(names)
            if types[name].startswith("*")
        }
        source = ASTSource(kernel, types, constants, aligned)
        listings.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
    return listings
