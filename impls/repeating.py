"""Compare results that should agree, on the device: repeated launches, and copies of a case."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsecheck.impls.guards import BadKernelError
from sparsecheck.spec.kernel import Repeats

Tensors = dict[str, Tensor]
_CHUNK = 2**27  # elements compared at a time
_JURY = 3  # launches whose element-wise median the others are compared with


def repeat(first: Tensors, launch: Callable[[], Tensors], repeats: Repeats) -> tuple[Tensors, int]:
    """One launch's tensors, a deviating one's if there is any, and how many deviated."""
    jury = [_copy(first), *(_copy(launch()) for _ in range(_JURY - 1))]
    # A race strikes other elements each time, so the median is right even if no launch is.
    usual = {name: torch.stack([j[name] for j in jury]).sort(dim=0).values[1] for name in first}
    tolerances = {
        name: torch.from_numpy(array).to(usual[name].device)
        for name, array in repeats.tolerances.items()
        if name in usual
    }
    shown, deviating = jury[0], 0
    for number in range(max(_JURY, repeats.launches)):
        tensors = jury[number] if number < _JURY else launch()
        if any(_deviates(tensors[name], usual[name], tolerances.get(name)) for name in usual):
            shown = shown if deviating else _copy(tensors)
            deviating += 1
    return shown, deviating


def compare_copies(tensors: Tensors, copies: int, repeats: Repeats) -> Tensors:
    """The first copy's tensors, once all other copies of the case have given the same."""
    firsts = {}
    for name, tensor in tensors.items():
        by_copy = tensor.unflatten(0, (copies, -1))
        firsts[name] = by_copy[0]
        tolerance = torch.from_numpy(repeats.tolerances[name]).to(tensor.device)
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


def _copy(tensors: Tensors) -> Tensors:
    """A kernel may hand out the same buffer at every call."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _deviates(got: Tensor, usual: Tensor, tolerance: Tensor | None) -> bool:
    agree = (got == usual) | (got.isnan() & usual.isnan())
    if tolerance is not None:
        agree |= (got.float() - usual.float()).abs() <= tolerance
    return not agree.all()
