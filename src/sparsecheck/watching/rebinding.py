"""Make every name for one object stand for another, wherever it was imported or stored."""

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import CellType, FrameType, FunctionType
from typing import Any

_HERE = str(Path(__file__).parent)


def rebind(old: Any, new: Any, spared: Collection[object] = ()) -> None:
    """In modules, objects, classes, dicts, closures, partials, defaults and the callers' locals."""
    # torch finds its builtins by their names in torch._C, and compares them by identity.
    modules = {n: getattr(m, "__dict__", None) for n, m in list(sys.modules.items())}
    spared = [*spared, *(names for n, names in modules.items() if n.startswith("torch._C"))]
    left_alone = set(map(id, spared))
    # After gc.freeze(), which servers call, the collector no longer knows of the modules.
    frozen = modules.values() if gc.get_freeze_count() else ()
    holders = [each for each in (*gc.get_referrers(old), *frozen) if id(each) not in left_alone]
    # Defaults, and a class's dict, can be changed only through their owners.
    owned = [h for h in holders if type(h) is tuple or (type(h) is dict and "__module__" in h)]
    for holder in (*(gc.get_referrers(*owned) if owned else ()), *holders):
        if id(holder) not in left_alone:
            _rebind_in(holder, old, new)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_a_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_a_function and not frame.f_code.co_filename.startswith(_HERE):
            _rebind_locals(frame, old, new)


def _rebind_in(holder: Any, old: Any, new: Any) -> None:
    kind = type(holder)  # isinstance would ask a proxy for its __class__
    if kind is CellType and holder.cell_contents is old:
        holder.cell_contents = new
    elif kind is staticmethod and holder.__func__ is old:
        holder.__init__(new)
    elif issubclass(kind, functools.partial) and holder.func is old:
        holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
    elif kind is FunctionType and any(each is old for each in holder.__defaults__ or ()):
        holder.__defaults__ = tuple(new if each is old else each for each in holder.__defaults__)
    elif issubclass(kind, type):
        binds = hasattr(type(old), "__get__")  # a builtin gets no `self`, and nor must its stand-in
        for name in _names_of(old, vars(holder)):
            setattr(holder, name, new if binds else staticmethod(new))
    elif issubclass(kind, dict) or (kind.__dictoffset__ and kind is not FunctionType):
        names = holder if issubclass(kind, dict) else vars(holder)
        for name in _names_of(old, names):
            dict.__setitem__(names, name, new)


def _names_of(value: Any, names: Mapping[Any, Any]) -> list[Any]:
    return [name for name, each in list(names.items()) if each is value]


def _rebind_locals(frame: FrameType, old: Any, new: Any) -> None:
    code, names = frame.f_code, frame.f_locals
    found = [name for name in code.co_varnames if names.get(name) is old]
    names.update(dict.fromkeys(found, new))
    if sys.version_info < (3, 13):  # there f_locals is a copy, which would keep tensors alive too
        if found:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        # A debugger writes that copy back, and would take a missing name as deleted.
        for name in (*code.co_varnames, *code.co_cellvars) if frame.f_trace is None else ():
            names.pop(name, None)
