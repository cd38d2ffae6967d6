"""Copy a kernel's tensors for judging. Of a sampled case, scan the whole and keep the sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats, copy_floats, dtype_name, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.verdict import Result, Stray

_PIECE = 2**22  # elements copied from the device at a time


def read_result(
    case: Case, tensors: Mapping[str, Any], deviating: int = 0, *, stays: bool = False
) -> Result:
    """`tensors` come from any framework, shaped as `Problem.shape_of` says.

    If the result `stays` and is judged whole, it is not copied from its device.
    """
    lse_dtype = dtype_name("lse", tensors["lse"]) if "lse" in tensors else "float32"
    if case.sample is None:
        arrays = {
            name: tensor.detach()
            if stays and hasattr(tensor, "detach")
            else copy_floats(name, tensor)
            for name, tensor in tensors.items()
        }
        return Result(arrays, lse_dtype, deviating)
    sifted = {name: _sift(case, case.sample, name, tensor) for name, tensor in tensors.items()}
    strays = {name: stray for name, (_, stray) in sifted.items() if stray}
    return Result({name: kept for name, (kept, _) in sifted.items()}, lse_dtype, deviating, strays)


def _sift(case: Case, sample: Sample, name: str, tensor: Any) -> tuple[Floats, Stray | None]:
    whole, (tokens, kv_heads) = case.problem.shape_of(name), sample.units(name)
    kept = np.empty(sample.shape_of(name, whole), copy_floats(name, tensor[:0]).dtype)
    is_known, answer = _known_rows(case, sample, name)
    first, step, count = None, max(1, _PIECE // int(np.prod(whole[1:]))), 0
    for start in range(0, whole[0], step):
        rows = slice(start, start + step)
        piece, known = copy_floats(name, tensor[rows]), is_known[rows]
        is_wrong = ~np.isfinite(piece)
        is_wrong[known] = _differs(piece[known], answer)

        is_here = (tokens >= start) & (tokens < rows.stop)
        units = tokens[is_here] - start, kv_heads[is_here]
        by_unit = len(piece), case.problem.kv_heads, *kept.shape[1:]
        kept[is_here] = piece.reshape(by_unit)[units]
        is_wrong.reshape(by_unit)[units] = False  # the oracle judges these

        count += int(np.count_nonzero(is_wrong))
        if count and first is None:
            token, head, *channel = where = first_index(is_wrong)
            expected = float(answer) if known[token, head] else None
            first = Stray(0, (start + token, head, *channel), float(piece[tuple(where)]), expected)
    return kept, first and first._replace(elements=count)


def _known_rows(case: Case, sample: Sample, name: str) -> tuple[Flags, str]:
    """Those [tokens, heads] whose answer needs no oracle, and that answer."""
    known = {
        "out": (sample.empty, case.conventions.empty_out),
        "lse": (sample.empty, case.conventions.empty_lse),
        "dq": (sample.idle, "0"),
    }
    return known.get(name, (np.zeros_like(sample.keys), "0"))


def _differs(values: Floats, answer: str) -> Flags | bool:
    if answer == "any":
        return False
    differs: Flags = ~np.isnan(values) if answer == "nan" else values != float(answer)
    return differs
