"""How our functions take their arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
Arguments = TypeVar("Arguments")


def takes(kind: Callable[..., Arguments]) -> Callable[[Callable[[Arguments], Any]], Function]:
    """Gives a function of one tuple the signature of that tuple's fields."""
    return lambda body: lambda *args, **kwargs: body(kind(*args, **kwargs))
