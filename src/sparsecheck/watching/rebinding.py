"""Make every name for one object stand for another, wherever it was imported or stored."""

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Collection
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
    for holder in (*gc.get_referrers(old), *frozen):
        if id(holder) not in left_alone:
            _rebind_in(holder, old, new)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_a_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_a_function and not frame.f_code.co_filename.startswith(_HERE):
            _rebind_locals(frame, old, new)


def _rebind_in(holder: Any, old: Any, new: Any) -> None:
    kind = type(holder)  # isinstance would ask a proxy for its __class__
    if kind is CellType:
        holder.cell_contents = new
    elif issubclass(kind, functools.partial) and holder.func is old:
        holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
    elif kind is staticmethod:
        holder.__init__(new)
    elif kind is tuple:
        for user in gc.get_referrers(holder):
            if type(user) is FunctionType and user.__defaults__ is holder:
                user.__defaults__ = tuple(new if each is old else each for each in holder or ())
    elif issubclass(kind, dict):
        _rebind_entries(holder, old, new)
    elif kind.__dictoffset__:  # an object that keeps its attributes inline
        _rebind_entries(vars(holder), old, new)


def _rebind_entries(names: dict[Any, Any], old: Any, new: Any) -> None:
    keys = [key for key, value in list(dict.items(names)) if value is old]
    may_be_a_class = keys and "__module__" in names
    owners = gc.get_referrers(names) if may_be_a_class else []
    owner = next((each for each in owners if issubclass(type(each), type)), None)
    for key in keys:
        if owner is None:
            dict.__setitem__(names, key, new)
        else:  # a builtin that a class holds gets no `self`, and nor must its stand-in
            binds = hasattr(type(old), "__get__")
            setattr(owner, key, new if binds else staticmethod(new))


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
