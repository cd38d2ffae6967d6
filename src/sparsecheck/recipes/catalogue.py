"""The built-in kernels by name, and what our own implementations claim."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sparsecheck.recipes.domain import Domain
from sparsecheck.recipes.keys import CASE_KEYS, RELATIONS
from sparsecheck.recipes.operator_domains import DOMAINS, varies
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.operators import OPERATORS


class BuiltIn(NamedTuple):
    sources: dict[str, str]  # for each operator, "module:name" inside impls
    package: str  # the import that it needs
    summary: str


def _each_operator(module: str, prefix: str, ops: Iterable[str] = OPERATORS) -> dict[str, str]:
    return {op: f"{module}:{prefix}_{op.replace('-', '_')}" for op in ops}


_BY_BLOCKS = "nsa", "mask1d", "mask2d", "decode"
_SIMULATE = "a mask for each query head, inside dense tiles"
_SDPA = "that back end of PyTorch's scaled_dot_product_attention"
BUILT_IN = {
    "torch": BuiltIn(
        _each_operator("torch", "torch")
        | {op: "torch:torch_attention" for op, operator in OPERATORS.items() if operator.attends},
        "torch",
        "dense masked attention",
    ),
    "triton": BuiltIn(_each_operator("triton", "triton"), "triton", "sparse Triton kernels"),
    "tilelang": BuiltIn(
        _each_operator("tilelang", "tilelang"), "tilelang", "sparse TileLang kernels"
    ),
    "triton-simulate": BuiltIn({"mask1d": "triton:triton_simulate"}, "triton", _SIMULATE),
    "tilelang-simulate": BuiltIn({"mask1d": "tilelang:tilelang_simulate"}, "tilelang", _SIMULATE),
    "flex": BuiltIn(
        _each_operator("peers.flex", "flex", (*_BY_BLOCKS, "attention")),
        "torch",
        "PyTorch's flex_attention",
    ),
    "fla": BuiltIn(
        _each_operator("peers.fla", "fla", ("nsa", "nsa-full")), "fla", "parallel_nsa from fla-core"
    ),
    "flash": BuiltIn(_each_operator("peers.sdpa", "flash", ("nsa", "dense")), "torch", _SDPA),
    "cudnn": BuiltIn(_each_operator("peers.sdpa", "cudnn", ("nsa", "dense")), "torch", _SDPA),
    "efficient": BuiltIn({"dense": "peers.sdpa:efficient_dense"}, "torch", _SDPA),
    "math": BuiltIn({"dense": "peers.sdpa:math_dense"}, "torch", _SDPA),
    "oracle": BuiltIn(
        dict.fromkeys(OPERATORS, "builtin:Oracle"), "numpy", "the float64 truth itself"
    ),
}
DEFAULT_KERNELS = ("torch", "triton", "tilelang")
TUNED_OPS = *_BY_BLOCKS, "sparse-mla", "mla-decode"
OUR_KNOB = "builtin_"  # starts the names of the knobs that our kernels for those take

_OUR_CHOICES: dict[str, Any] = {
    name: key.words for name, key in CASE_KEYS.items() if not (key.has_sizes or name in FEATURES)
} | {
    "dtype": "float16,bfloat16",
    "selection": "sparse",
    "queries": RELATIONS,
    "head_dim": "16..256",
    "value_dim": "same,16..256",
    "block_size": "16..128",
    "page_size": "1,16,48,64,256",
    "static": "dtype,block_size,head_dim,value_dim",
}


def _our_domain(op: str) -> Domain:
    operator = DOMAINS[op]
    limits = {key: given for key, given in operator.limits.items() if key != "dtype"}
    choices = {**_OUR_CHOICES, **limits, **operator.ours}
    return Domain(op=op, **{key: given for key, given in choices.items() if varies(op, key)})


OUR_DOMAINS = {op: _our_domain(op) for op in OPERATORS}
OUR_DOMAIN = OUR_DOMAINS["nsa"]
_MODS = "sparsecheck.impls.presets.mods"
OUR_MODS = {"mask_mod": f"none,{_MODS}:dilated", "score_mod": f"none,{_MODS}:tempered"}
OUR_CONVENTIONS = Conventions(duplicates="once")


def our_conventions(op: str) -> Conventions:
    return OUR_CONVENTIONS.override(DOMAINS[op].our_conventions)


def canonical_kernel(name: str) -> str:
    """A built-in's name in any letter case. In a path or a module's name, case matters."""
    words = name.lower().split()
    is_built_in = words and words[0] in BUILT_IN and set(words[1:]) <= OPERATORS.keys()
    return " ".join(words) if is_built_in else name.strip()
