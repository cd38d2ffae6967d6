"""Compile the Triton kernels for Hopper without a GPU. The interpreter must be off."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparsecheck.impls.triton.backward import key_gradient_kernel, query_gradient_kernel
from sparsecheck.impls.triton.forward import forward_kernel
from sparsecheck.impls.triton.sizes import FORWARD, KEY_GRADIENT, QUERY_GRADIENT, tile_sizes
from sparsecheck.impls.triton.tiles import ALIGNED, DYNAMIC

_TYPES = {
    **dict.fromkeys(DYNAMIC, "i32"),
    **dict.fromkeys(("Blocks", "Lengths", "Seats", "QStarts", "KStarts"), "*i32"),
    **dict.fromkeys(("Readers", "ReaderStarts", "PieceStarts", "PieceOwners"), "*i32"),
    **dict.fromkeys(("Lse", "GradLse", "Terms", "PartK", "PartV"), "*fp32"),
    "Members": "*i64",
    "scale": "fp32",
}
_DIMS = {"K": "D", "V": "DV"}


def compile_for_hopper(dtype: str, head_dim: int, value_dim: int, block_size: int) -> list[str]:
    """Build each attention kernel's sm_90a cubin, and return its PTX."""
    values = {"float16": "*fp16", "bfloat16": "*bf16"}[dtype]
    listings = []
    for kernel, tuning, tiled in (
        (forward_kernel, FORWARD, "KV"),
        (query_gradient_kernel, QUERY_GRADIENT, "KV"),
        (key_gradient_kernel, KEY_GRADIENT, ""),
    ):
        names, sizes = kernel.arg_names, tile_sizes(head_dim, value_dim, block_size) | tuning
        types = {name: "constexpr" if name in sizes else _TYPES.get(name, values) for name in names}
        types |= {
            n: _descriptor(values, sizes, n) for n in tiled if sizes[_DIMS[n]] % ALIGNED.value == 0
        }
        constants = {name: sizes[name] for name in names if name in sizes}
        aligned = {
            (position,): [["tt.divisibility", 16]]
            for position, name in enumerate(names)
            if types[name].startswith("*")
        }
        source = ASTSource(kernel, types, constants, aligned)
        options = {"num_stages": tuning["num_stages"]}
        listings.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"])
    return listings


def _descriptor(values: str, sizes: dict[str, int], name: str) -> str:
    """The type of what `operands.by_tiles` gives."""
    return f"tensordesc<{values[1:]}[1, 1, 1, {sizes['KEYS']}, {sizes[f'{_DIMS[name]}_TILE']}]>"
