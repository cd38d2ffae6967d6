"""The built-in kernels by name, and what our own implementations claim."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.dimensions import DIMENSIONS
from sparsecheck.spec.domain import Domain
from sparsecheck.spec.operators import OPERATORS


class BuiltIn(NamedTuple):
    sources: dict[str, str]  # for each operator, "module:name" inside impls
    package: str  # the import that it needs
    summary: str


def _each_operator(module: str, prefix: str, ops: Iterable[str] = OPERATORS) -> dict[str, str]:
    return {op: f"{module}:{prefix}_{op}" for op in ops}


_ATTENDING = [op for op, operator in OPERATORS.items() if operator.attends]
_SIMULATE = "a mask for each query head, inside dense tiles"
_SDPA = "PyTorch's, on full selections"
BUILT_IN = {
    "torch": BuiltIn(_each_operator("dense", "torch"), "torch", "dense masked attention"),
    "triton": BuiltIn(_each_operator("triton", "triton"), "triton", "sparse Triton kernels"),
    "tilelang": BuiltIn(
        _each_operator("tilelang", "tilelang"), "tilelang", "sparse TileLang kernels"
    ),
    "triton-simulate": BuiltIn({"mask1d": "triton:triton_simulate"}, "triton", _SIMULATE),
    "tilelang-simulate": BuiltIn({"mask1d": "tilelang:tilelang_simulate"}, "tilelang", _SIMULATE),
    "flex": BuiltIn(
        _each_operator("flex", "flex", _ATTENDING), "torch", "PyTorch's flex_attention"
    ),
    "fla": BuiltIn({"nsa": "fla:fla_nsa"}, "fla", "parallel_nsa from fla-core"),
    "flash": BuiltIn({"nsa": "sdpa:flash"}, "torch", _SDPA),
    "cudnn": BuiltIn({"nsa": "sdpa:cudnn"}, "torch", _SDPA),
    "oracle": BuiltIn(
        dict.fromkeys(OPERATORS, "builtin:Oracle"), "numpy", "the float64 truth itself"
    ),
}
DEFAULT_KERNELS = ("torch", "triton", "tilelang")

_OUR_CHOICES: dict[str, Any] = {key: d.words for key, d in DIMENSIONS.items() if not d.sizes} | {
    "dtype": "float16,bfloat16",
    "selection": "sparse",
    "head_dim": "16..256",
    "value_dim": "same,16..256",
    "block_size": "16..128",
    "page_size": "1,16,48,64,256",
    "static": "dtype,block_size,head_dim,value_dim",
}
OUR_DOMAINS = {
    op: Domain(op=op, **{key: given for key, given in _OUR_CHOICES.items() if operator.varies(key)})
    for op, operator in OPERATORS.items()
}
OUR_DOMAIN = OUR_DOMAINS["nsa"]
OUR_CONVENTIONS = Conventions(duplicates="once")


def canonical_kernel(name: str) -> str:
    """A built-in's name in any letter case. In a path or a module's name, case matters."""
    words = name.lower().split()
    is_built_in = words and words[0] in BUILT_IN and set(words[1:]) <= OPERATORS.keys()
    return " ".join(words) if is_built_in else name.strip()
