"""Compare results that should agree, on the device: repeated launches, and copies of a case."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsecheck.impls.adapter.guards import BadKernelError
from sparsecheck.recipes.kernel import RELAUNCHED, Repeats
from sparsecheck.spec.case import Case

Tensors = dict[str, Tensor]
_CHUNK = 2**27  # elements compared at a time
_JURY = 3  # launches whose element-wise median the others are compared with


def tolerances_for(tensors: Tensors, case: Case, repeats: Repeats) -> Tensors:
    """On the device, shaped as `Problem.shape_of` says. Outside a sample no tolerance is known."""
    tolerances = {}
    for name in repeats.tolerances.keys() & tensors.keys():
        known = torch.from_numpy(repeats.tolerances[name]).to(tensors[name].device)
        tolerances[name] = known
        if case.sample:
            tolerances[name] = known.new_full(case.problem.shape_of(name), math.inf)
            tokens, kv_heads = (
                torch.tensor(each.tolist()).long() for each in case.sample.units(name)
            )
            tolerances[name].unflatten(1, (case.problem.kv_heads, -1))[tokens, kv_heads] = known
    return tolerances


def for_each_copy(tolerances: Tensors, copies: int) -> Tensors:
    return {name: torch.cat([tolerance] * copies) for name, tolerance in tolerances.items()}


def repeat(
    first: Tensors, launch: Callable[[], Tensors], launches: int, tolerances: Tensors
) -> tuple[Tensors, int]:
    """One launch's tensors, a deviating one's if there is any, and how many deviated."""

    def again() -> Tensors:
        RELAUNCHED.set()
        if (tensors := launch()).keys() != first.keys():
            names = (", ".join(each) for each in (first, tensors))
            raise BadKernelError(f"returns differ: {', and then '.join(names)}")
        return tensors

    jury = [_copy(first), *(_copy(again()) for _ in range(_JURY - 1))]
    # A race strikes other elements each time, so the median is right even if no launch is.
    usual = {name: _median(*(each[name] for each in jury)) for name in first}
    shown, deviating = jury[0], 0
    for number in range(max(_JURY, launches)):
        tensors = jury[number] if number < _JURY else again()
        if any(_deviates(tensors[name], usual[name], tolerances.get(name)) for name in usual):
            shown = shown if deviating else _copy(tensors)
            deviating += 1
    return shown, deviating


def compare_copies(tensors: Tensors, copies: int, tolerances: Tensors) -> Tensors:
    """The first copy's tensors, once all other copies of the case have given the same."""
    firsts = {}
    for name, tensor in tensors.items():
        by_copy = tensor.unflatten(0, (copies, -1))
        firsts[name] = by_copy[0]
        tolerance = tolerances[name]
        step = max(1, _CHUNK // max(1, by_copy[0].numel()))
        for start in range(0, copies, step):
            chunk = by_copy[start : start + step]
            if _deviates(chunk, by_copy[0], tolerance):
                copy = next(
                    n for n, c in enumerate(chunk, start) if _deviates(c, by_copy[0], tolerance)
                )
                raise BadKernelError(
                    f"copies differ: {name} of copy {copy:,} of {copies:,}, from element "
                    f"{copy * by_copy[0].numel():,} on, is not that of the first"
                )
    return firsts


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """With NaN as the largest value. Sorting would take several times the memory."""
    return torch.maximum(torch.fmin(a, b), torch.fmin(torch.maximum(a, b), c))


def _copy(tensors: Tensors) -> Tensors:
    """A kernel may hand out the same buffer at every call."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _deviates(got: Tensor, usual: Tensor, tolerance: Tensor | None) -> bool:
    agree = (got == usual) | (got.isnan() & usual.isnan())
    if tolerance is not None:
        agree |= (got.float() - usual.float()).abs() <= tolerance
    return not agree.all()
