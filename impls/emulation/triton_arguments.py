"""The memory that one launch of a Triton kernel was given, and where an address lies in it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from sparsecheck.spec.arrays import Flags

Addresses = NDArray[np.uint64]


class _Storage:
    """One allocation: its tensors, and the margins and gaps round them."""

    def __init__(self, tensor: Tensor, is_input: bool) -> None:
        storage = tensor.untyped_storage()
        self.start, self.is_input = storage.data_ptr(), is_input
        self.is_element = np.zeros(storage.nbytes(), bool)  # for each byte
        self.names: list[str] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self.names.append(name)
        # A wrapper may pass one part of a tensor, for the kernel to find the others from.
        for whole in (tensor, tensor if tensor._base is None else tensor._base):
            item = whole.element_size()
            strides = *(stride * item for stride in whole.stride()), 1
            first = self.is_element[whole.data_ptr() - self.start :]
            as_strided(first, (*whole.shape, item), strides)[...] = True

    def holds(self, addresses: Addresses) -> Flags:
        return (addresses >= self.start) & (addresses < self.start + len(self.is_element))

    @property
    def name(self) -> str:
        return " or ".join(self.names)

    def side_of(self, address: int) -> str:
        offset = max(0, address - self.start)
        if not self.is_element[:offset].any():
            return "before the start of"
        return "between the rows of" if self.is_element[offset:].any() else "past the end of"


class Arguments:
    def __init__(self, arguments: Mapping[str, Any], is_input: Callable[[Tensor], bool]) -> None:
        storages: dict[int, _Storage] = {}
        for name, argument in arguments.items():
            for tensor in tensors_in(argument):
                start = tensor.untyped_storage().data_ptr()
                storages[start] = storages.get(start) or _Storage(tensor, is_input(tensor))
                storages[start].add(name, tensor)
        self._storages = list(storages.values())

    def are_elements(self, addresses: Addresses, *, of_inputs: bool = True) -> Flags:
        found = np.zeros(addresses.shape, bool)
        for storage in self._storages:
            if (of_inputs or not storage.is_input) and (held := storage.holds(addresses)).any():
                found[held] = storage.is_element[addresses[held] - storage.start]
        return found

    def are_allocated(self, addresses: Addresses) -> bool:
        return bool(np.any([each.holds(addresses) for each in self._storages], axis=0).all())

    def name_at(self, address: Addresses) -> str:
        return next(storage.name for storage in self._storages if storage.holds(address))

    def whereabouts(self, stray: Addresses, accessed: Addresses) -> str:
        """Of one access's stray addresses. Its others tell which tensor it meant."""
        meant = max(self._storages, key=lambda storage: storage.holds(accessed).sum(), default=None)
        if meant is None or not meant.holds(accessed).any():
            return "outside every tensor"
        if len(outside := stray[~self.are_elements(stray)]):
            return f"{meant.side_of(int(outside[0]))} {meant.name}"
        return f"into the input {meant.name}"


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield from [argument] if argument.numel() else ()
    elif isinstance(argument, tuple):
        for each in argument:
            yield from tensors_in(each)
    elif hasattr(argument, "base"):  # a descriptor, or a reinterpreted tensor
        yield from tensors_in(argument.base)
