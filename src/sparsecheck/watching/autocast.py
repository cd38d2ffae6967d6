"""Under autocast a function gets float32 inputs, and rounds them to the dtype of its out."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsecheck.watching.dialects import Arguments

# It may scale q, k or both before they are rounded, or round only its result.
_LEFT_WIDE = "q", "k", "qk", "qkv"


def as_computed(given: Arguments, out: Any) -> Iterator[Arguments]:
    """The inputs that it may have worked on, the usual ones first. Only those have out's dtype."""
    if not isinstance(out, Tensor) or out.dtype not in (torch.float16, torch.bfloat16):
        yield given
        return
    operands = [name for name in "qkv" if name in given and given[name].itemsize > 1]  # not fp8
    rounded = given | {name: given[name].to(out.dtype) for name in operands}
    biases: list[Arguments] = [{}]
    if "bias" in given and given["bias"].dtype not in (torch.bool, out.dtype):
        biases.insert(0, {"bias": given["bias"].to(out.dtype)})
    yield from (rounded | bias for bias in biases)
    wide = {name for name in operands if given[name].dtype is torch.float32}
    for left in dict.fromkeys(filter(None, (frozenset(wide & {*names}) for names in _LEFT_WIDE))):
        mixed = {name: (given if name in left else rounded)[name].float() for name in operands}
        yield from (given | mixed | bias for bias in biases)
