"""The float32 fallback of a TileLang kernel, whose CPU target has neither bfloat16 nor fp8."""

import re
from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.emulation.provenance import CPU_TARGET, note_fallback
from sparsecheck.impls.emulation.tilelang_rounding import NARROW, with_explicit_rounding
from sparsecheck.spec.errors import UnavailableError

_NARROW_IN_JSON = re.compile(f'"({"|".join(NARROW)})"')
_READS_BITS = re.compile(r"\breinterpret\b")


class Widened:
    """`program` has float32 in their place, and rounds as they do. Its caller still uses them."""

    def __init__(self, program: Any) -> None:
        from tilelang import tvm

        self._declared = [program.buffer_map.get(parameter) for parameter in program.params]
        self.program, text = program, tvm.ir.save_json(program)
        self._is_widened = bool(_NARROW_IN_JSON.search(text))
        if self._is_widened:
            if _READS_BITS.search(text):
                raise UnavailableError(f"the {CPU_TARGET} has no bfloat16 or fp8 to reinterpret")
            text = tvm.ir.save_json(with_explicit_rounding(program))
            self.program = tvm.ir.load_json(_NARROW_IN_JSON.sub('"float32"', text))

    def launch(self, kernel: Any, *arguments: Any) -> Any:
        if not self._is_widened:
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
    if not isinstance(given, Tensor) or declared not in NARROW.values():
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
