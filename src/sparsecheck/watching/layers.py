"""Tell from the stack which module makes a call, and at which step. No hook is put on a model."""

import inspect
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

_MODULE_CALL = Module._call_impl.__code__
_OURS = str(Path(__file__).parent)


class Place(NamedTuple):
    layer: str
    step: int


class Layers:
    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()
        self._modules: WeakValueDictionary[str, Module] = WeakValueDictionary()
        self._passes: Counter[str] = Counter()  # of each outermost module
        self._steps: dict[str, int] = {}  # the latest of each layer
        self._mark = f"sparsecheck step {id(self)}"

    def here(self) -> Place | None:
        """None where a checkpoint repeats a call only to get its saved tensors back."""
        frames = _callers()
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and any(frame.f_code.co_name == "recompute_fn" for frame in frames):
            return None
        calls = [frame for frame in frames if frame.f_code is _MODULE_CALL]
        layer = self._name_of(calls[0], frames) if calls else frames[0].f_code.co_qualname
        if is_in_backward:
            return Place(layer, self._steps.get(layer, 0))
        # A pass is known by a mark among its frame's names: holding the frame would hold tensors.
        names = calls[-1].f_locals if calls else {}
        if self._mark not in names:
            outermost = self._name_of(calls[-1], frames) if calls else layer
            names[self._mark] = self._passes[outermost]
            self._passes[outermost] += 1
        self._steps[layer] = names[self._mark]
        return Place(layer, self._steps[layer])

    def _name_of(self, call: FrameType, frames: list[FrameType]) -> str:
        """As `named_modules` of the outermost module that holds it gives it."""
        module = call.f_locals["self"]
        for root in () if module in self._names else _modules_in(reversed(frames)):
            for name, each in root.named_modules():
                if each not in self._names:
                    self._add(name or type(each).__name__, each)
        return str(self._names[module])

    def _add(self, name: str, module: Module) -> None:
        """Two models, such as a student and its teacher, have the same names."""
        unique, number = name, 1
        while unique in self._modules:
            number += 1
            unique = f"{name} #{number}"
        self._names[module], self._modules[unique] = unique, module


def _callers() -> list[FrameType]:
    """Those of the watched function, the innermost first."""
    frame, frames = inspect.currentframe(), []
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _modules_in(frames: Iterator[FrameType]) -> Iterator[Module]:
    for frame in frames:
        is_a_method = frame.f_code is _MODULE_CALL or frame.f_code.co_name == "forward"
        if is_a_method and isinstance(module := frame.f_locals.get("self"), Module):
            yield module
