"""Hear of each tensor that a kernel's wrapper allocates, under whichever name it does so.

A `TorchFunctionMode` would not do: torch suspends it inside custom operators and `backward()`,
which is where production kernels allocate. So the names themselves are rebound for a launch.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Listener = Callable[[Tensor, bool], Tensor]  # (a new tensor, whether it is zeroed) -> what to use
_OF_TORCH = "empty", "empty_like", "empty_strided", "empty_permuted", "zeros", "zeros_like"
_OF_TENSORS = "new_empty", "new_empty_strided", "new_zeros"
_listeners: list[Listener] = []


def _reporting(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    is_zeroed = "zeros" in allocate.__name__

    @functools.wraps(allocate)
    def reported(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        if torch.compiler.is_compiling() or "out" in kwargs or not _listeners:
            return tensor
        return _listeners[-1](tensor, is_zeroed)

    return reported


# Made once: torch.compile would compile anew for each new function object.
_names: list[tuple[Any, str, Callable[..., Tensor]]] = [
    (owner, name, getattr(owner, name))
    for owner, names in ((torch, _OF_TORCH), (Tensor, _OF_TENSORS))
    for name in names
]
_REPORTING = {id(allocate): _reporting(allocate) for _, _, allocate in _names}
_scanned: set[str] = set()


@contextmanager
def allocations_reported_to(listener: Listener) -> Iterator[None]:
    _find_aliases()
    for owner, name, allocate in _names:
        setattr(owner, name, _REPORTING[id(allocate)])
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
        for owner, name, allocate in _names:
            setattr(owner, name, allocate)


def _find_aliases() -> None:
    """Those that `from torch import empty` has left in modules imported since the last launch."""
    for module_name in sys.modules.keys() - _scanned:
        _scanned.add(module_name)
        if module_name.partition(".")[0] != "torch":
            module = sys.modules[module_name]
            members = list(getattr(module, "__dict__", {}).items())
            _names.extend((module, name, it) for name, it in members if id(it) in _REPORTING)
