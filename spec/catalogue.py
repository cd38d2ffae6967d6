"""The built-in kernels by name, and what our own implementations claim."""

from typing import NamedTuple

from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.dimensions import DIMENSIONS
from sparsecheck.spec.domain import Domain, override


class BuiltIn(NamedTuple):
    source: str  # "module:name"
    package: str  # the import that it needs
    summary: str


BUILT_IN = {
    "torch": BuiltIn("sparsecheck.impls.dense:torch_nsa", "torch", "dense masked attention"),
    "triton": BuiltIn("sparsecheck.impls.triton:triton_nsa", "triton", "sparse Triton kernels"),
    "tilelang": BuiltIn(
        "sparsecheck.impls.tilelang:tilelang_nsa", "tilelang", "sparse TileLang kernels"
    ),
    "fla": BuiltIn("sparsecheck.impls.fla:fla_nsa", "fla", "parallel_nsa from fla-core"),
    "flash": BuiltIn("sparsecheck.impls.sdpa:flash", "torch", "PyTorch's, on full selections"),
    "cudnn": BuiltIn("sparsecheck.impls.sdpa:cudnn", "torch", "PyTorch's, on full selections"),
    "oracle": BuiltIn("sparsecheck.impls.builtin:ORACLE", "numpy", "the float64 truth itself"),
}
DEFAULT_KERNELS = ("torch", "triton", "tilelang")

_EVERY_WORD = override(Domain(), {key: d.words for key, d in DIMENSIONS.items() if not d.sizes})
OUR_DOMAIN = override(
    _EVERY_WORD,
    {
        "dtype": "float16,bfloat16",
        "selection": "sparse",
        "head_dim": "16..256",
        "value_dim": "same,16..256",
        "block_size": "16..128",
        "static": "dtype,block_size,head_dim,value_dim",
    },
)
OUR_CONVENTIONS = Conventions(duplicates="once")


def canonical_kernel(name: str) -> str:
    """A built-in's name in any letter case. In a path or a module's name, case matters."""
    return name.strip().lower() if name.strip().lower() in BUILT_IN else name.strip()
