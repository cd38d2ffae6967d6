"""Catch a kernel that writes where it should not, or leaves its output unwritten."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparsecheck.impls.adapter.allocators import allocations_reported_to
from sparsecheck.spec.layout import ALLOCATED, Layout
from sparsecheck.spec.poison import POISON_BITS

_POISON_WORD = POISON_BITS - 2**16  # as an int16
_BAND_TOKENS = 128  # a band is as long as the overrun of one tile
_BAND_BYTES = 4096, 2**22
_PLAIN = Layout()
_watched: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by their storage's address


class BadKernelError(Exception):
    """The kernel is wrong whatever its values are. The text is "short name: detail"."""


def is_input(tensor: Tensor) -> bool:
    """Whether it shares the memory of an input of the present launch."""
    return tensor.untyped_storage().data_ptr() in _watched


@contextmanager
def apart(device: torch.device, is_bare: bool) -> Iterator[None]:
    """Allocate outside torch's pool, in which compute-sanitizer takes any access for legal."""
    if not is_bare or device.type != "cuda":
        yield
        return
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        yield
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


class Guards:
    """Watches inputs, and the tensors that a kernel's wrapper allocates."""

    def __init__(self, device: torch.device, enabled: bool, layout: Layout = _PLAIN) -> None:
        self._device, self._has_bands = device, ALLOCATED not in layout.bare
        self._holds_ones = layout.refilled == ALLOCATED
        self.enabled = enabled and not os.environ.get("SPARSECHECK_NO_GUARDS")
        self._inputs: list[tuple[str, Tensor]] = []
        self._remembered: list[Tensor] = []
        self._bands: list[tuple[str, Tensor]] = []

    def watch(self, name: str, buffer: Tensor) -> None:
        """`buffer` holds an input, and any margin round it."""
        if self.enabled and buffer.numel():
            raw = _watched[buffer.untyped_storage().data_ptr()] = buffer.view(-1).view(torch.uint8)
            self._inputs.append((name, raw))

    def remember(self) -> None:
        """The inputs must stay as they are now."""
        self._remembered = [raw.clone() for _, raw in self._inputs]

    def allocations(self) -> AbstractContextManager[None]:
        """Put bands round new floating-point tensors, and fill the uninitialised ones with NaN."""
        return allocations_reported_to(self._guarded)

    def check(self) -> None:
        bands, self._bands = self._bands, []
        problems = [
            (f"input modified: the kernel wrote to {name} or next to it", (now != before).any())
            for (name, now), before in zip(self._inputs, self._remembered, strict=True)
        ] + [
            (f"out-of-bounds write: the kernel wrote {where}", (band != _POISON_WORD).any())
            for where, band in bands
        ]
        if problems:
            found = torch.stack([flag for _, flag in problems]).tolist()  # one synchronisation
            if any(found):
                raise BadKernelError(problems[found.index(True)][0])

    def _guarded(self, tensor: Tensor, is_zeroed: bool) -> Tensor:
        if not self._can_guard(tensor):
            return tensor
        with torch.no_grad():
            tensor.set_(*self._banded_storage(tensor))
            if is_zeroed:
                return tensor.zero_()
            return tensor.fill_(1) if self._holds_ones else tensor

    def _can_guard(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        is_here = tensor.device.type == self._device.type
        return (
            self.enabled
            and is_plain
            and is_here
            and tensor.is_floating_point()
            and tensor.element_size() > 1
            and tensor.numel() > 0
        )

    def _banded_storage(self, tensor: Tensor) -> tuple[Any, ...]:
        """The arguments of `Tensor.set_` for the middle of a poisoned buffer."""
        item, size = tensor.element_size(), tensor.untyped_storage().nbytes()
        band = _BAND_TOKENS * math.prod(tensor.shape[-2:]) * item
        band = min(max(band, _BAND_BYTES[0]), _BAND_BYTES[1]) // 512 * 512  # keeps the alignment
        band, device = band if self._has_bands else 0, tensor.device
        with apart(device, is_bare=not band):
            raw = torch.full((size // 2 + band,), _POISON_WORD, dtype=torch.int16, device=device)
        what = f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"
        self._bands += [
            (f"before {what}", raw[: band // 2]),
            (f"past the end of {what}", raw[(band + size) // 2 :]),
        ]
        return raw.untyped_storage(), band // item, tensor.shape, tensor.stride()
