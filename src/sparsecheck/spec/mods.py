"""FlexAttention's `mask_mod` and `score_mod`. Between processes, and in files, they go by name."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sparsecheck.spec.errors import invalid
from sparsecheck.spec.importing import import_source

Function = Callable[..., Any]
_NAMED = 'a function at the top level of a file, or "path.py:name" of a variable that holds one'


@dataclass(frozen=True)
class Mod:
    argument: str
    given: Function | str

    @cached_property
    def function(self) -> Function:
        """A name is imported only now, so that opening a file runs no code."""
        if not isinstance(self.given, str):
            return self.given
        source, _, name = self.given.rpartition(":")
        if not callable(found := getattr(import_source(source), name, None)):
            raise invalid(self.argument, self.given, _NAMED)
        function: Function = found
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return Mod, (self.argument, self.given)


def read_mod(argument: str, given: Any) -> Mod:
    if isinstance(given, Mod):
        return given
    return Mod(argument, given if callable(given) else name_of(argument, given))


def name_of(argument: str, given: Any) -> str:
    if isinstance(given, str):
        source, _, name = given.strip().rpartition(":")
        if source and name.isidentifier():
            return f"{source}:{name}"
    elif inspect.isfunction(given) and given.__qualname__.isidentifier():
        module = sys.modules.get(given.__module__)
        is_in_a_package = module is not None and bool(module.__package__)
        source = given.__module__ if is_in_a_package else given.__code__.co_filename
        if is_in_a_package or source.endswith(".py"):
            return f"{source}:{given.__name__}"
    raise invalid(argument, given, _NAMED)
