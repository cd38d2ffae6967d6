"""The float32 fallback of a TileLang kernel, whose CPU target has neither bfloat16 nor fp8."""

import re
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.emulation.provenance import CPU_TARGET, note_fallback
from sparsecheck.spec.errors import UnavailableError

_NARROW = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
_NARROW_IN_JSON = re.compile(r'"(bfloat16|float8_e4m3(?:fn)?|float8_e5m2)"')
_READS_BITS = re.compile(r"\breinterpret\b")


class Widened:
    """`program` has float32 in their place. Its caller still passes and gets the narrow types."""

    def __init__(self, program: Any) -> None:
        from tilelang import tvm

        text, self._count = _NARROW_IN_JSON.subn('"float32"', tvm.ir.save_json(program))
        if self._count and _READS_BITS.search(text):
            raise UnavailableError(f"the {CPU_TARGET} has no bfloat16 or fp8 to reinterpret")
        self.program = tvm.ir.load_json(text) if self._count else program
        self._declared = [program.buffer_map.get(parameter) for parameter in program.params]

    def launch(self, kernel: Any, *arguments: Any) -> Any:
        if not self._count:
            return kernel(*arguments)
        note_fallback(CPU_TARGET)
        returned = [index % len(self._declared) for index in kernel.adapter.result_idx]
        dtypes = [None if buffer is None else buffer.dtype.as_torch() for buffer in self._declared]
        expected = (dtype for index, dtype in enumerate(dtypes) if index not in returned)
        storages: dict[int, tuple[Tensor, Tensor]] = {}
        arguments = tuple(_wide(*each, storages) for each in zip(arguments, expected, strict=True))
        outputs = kernel(*arguments)
        for narrow, written in storages.values():  # an unchanged NaN must keep its bits
            is_changed = written.view(torch.int32) != narrow.float().view(torch.int32)
            narrow.copy_(torch.where(is_changed, written.to(narrow.dtype), narrow))
        if len(returned) == 1:
            return outputs.to(dtypes[returned[0]])
        return [x.to(dtypes[index]) for x, index in zip(outputs or (), returned, strict=True)]


def _wide(given: Any, declared: Any, storages: dict[int, tuple[Tensor, Tensor]]) -> Any:
    """The whole storage is copied, so that strides, aliases and guard bands stay as they are."""
    if not isinstance(given, Tensor) or declared not in _NARROW:
        return given
    if given.dtype is not declared:
        raise UnavailableError(f"the kernel is declared for {declared}, and got {given.dtype}")
    storage = given.untyped_storage()
    if storage.data_ptr() not in storages:
        whole = torch.tensor([], dtype=given.dtype).set_(storage)
        storages[storage.data_ptr()] = whole, whole.float()
    return storages[storage.data_ptr()][1].as_strided(
        given.shape, given.stride(), given.storage_offset()
    )
