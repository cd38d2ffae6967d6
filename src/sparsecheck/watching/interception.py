"""Put a stand-in in a function's place, which shows each call to an observer."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from sparsecheck.spec.errors import invalid, one_of
from sparsecheck.watching.rebinding import rebind

Function = Callable[..., Any]
Ending = Callable[[Any], None]  # it is given what the call returned, or RAISED
Observer = Callable[[tuple[Any, ...], dict[str, Any]], Ending | None]
RAISED = object()


def function_in(module: ModuleType, name: str) -> Function:
    if not hasattr(module, name):
        functions = [n for n, x in vars(module).items() if callable(x) and not n.startswith("_")]
        expected = one_of(functions, name) if functions else "a function that it defines"
        raise invalid(f"the name in {module.__name__}", name, expected)
    found: Function = getattr(module, name)
    # A stand-in is a plain function, so it could not be subclassed, or launched as kernel[grid].
    if not callable(found) or isinstance(found, type) or hasattr(found, "__getitem__"):
        raise invalid(name, found, "a function that returns attention's results")
    return found


class Interception:
    def __init__(self, module: ModuleType, name: str, observer: Observer) -> None:
        self.traced = 0  # calls that torch.compile took into a graph
        self._module, self._name, self._observer = module, name, observer
        self._function, self._stand_in = function_in(module, name), self._make_stand_in()
        self._thread = threading.local()
        self._is_on = True
        rebind(self._function, self._stand_in, self._own_references())
        setattr(module, name, self._stand_in)

    def end(self) -> None:
        """A stand-in that was stored where none is sought only passes its calls on."""
        self._is_on = False
        rebind(self._stand_in, self._function, self._own_references())
        if getattr(self._module, self._name) is self._stand_in:
            setattr(self._module, self._name, self._function)

    def _own_references(self) -> list[object]:
        cells = getattr(self._stand_in, "__closure__", ())
        return [self, vars(self), vars(self._stand_in), *cells]

    def _make_stand_in(self) -> Function:
        function = function_in(self._module, self._name)

        def count_trace() -> bool:
            self.traced += self._is_on
            return True

        # This is torch.compiler.assume_constant_result, less seconds for importing Dynamo: the
        # count is made once while tracing, and neither enters the graph nor breaks it.
        vars(count_trace)["_dynamo_marked_constant"] = True

        @functools.wraps(function)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and count_trace():
                return function(*args, **kwargs)
            return self._call(args, kwargs)

        # pickle finds a function by these.
        stand_in.__module__, stand_in.__qualname__ = self._module.__name__, self._name
        return stand_in

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_on or getattr(self._thread, "is_inside", False):
            return self._function(*args, **kwargs)
        self._thread.is_inside, ending, returned = True, None, RAISED
        try:
            ending = self._observer(args, kwargs)
            returned = self._passed_on(args, kwargs)
            return returned
        finally:
            self._thread.is_inside = False
            if ending:
                ending(returned)

    def _passed_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor subclass, like a causal bias, compares a function with what its name holds."""
        if not torch.overrides.has_torch_function((*args, *kwargs.values())):
            return self._function(*args, **kwargs)
        bound = getattr(self._module, self._name)
        if bound is not self._stand_in:
            return self._function(*args, **kwargs)
        setattr(self._module, self._name, self._function)
        try:
            return self._function(*args, **kwargs)
        finally:
            setattr(self._module, self._name, bound)
