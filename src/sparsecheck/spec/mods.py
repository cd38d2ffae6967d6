"""FlexAttention's `mask_mod` and `score_mod`. Between processes, and in files, they go by name."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sparsecheck.spec.errors import InputError, invalid
from sparsecheck.spec.importing import import_source

Function = Callable[..., Any]
_NAMED = 'a function at the top level of an imported file, or a variable as "path.py:name"'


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
        try:
            found = getattr(import_source(source), name, None)
        except InputError as error:
            raise InputError(f"{self.argument}: {error}") from None
        if not callable(found):
            raise invalid(self.argument, self.given, f"a function that {source} has")
        function: Function = found
        return function

    @property
    def name(self) -> str:
        """Empty if importing cannot find it again. Importing a running script would rerun it."""
        if isinstance(given := self.given, str):
            source, _, name = given.strip().rpartition(":")
        elif inspect.isfunction(given) and given.__module__ != "__main__":
            name, file = given.__qualname__, Path(given.__code__.co_filename)
            file = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            is_in_a_package = getattr(sys.modules.get(given.__module__), "__package__", "")
            if not is_in_a_package and file.suffix != ".py":
                return ""
            source = given.__module__ if is_in_a_package else str(file)
        else:
            return ""
        return f"{source}:{name}" if source and name.isidentifier() else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Mod, (self.argument, self.given)


def read_mod(argument: str, given: Any) -> Mod:
    if isinstance(given, Mod):
        return given
    return Mod(argument, given if callable(given) else name_of(argument, given))


def name_of(argument: str, given: Any) -> str:
    if name := Mod(argument, given).name:
        return name
    raise invalid(argument, given, _NAMED)
