"""Put hooks round the methods of Triton's interpreter for a while."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

Method = Callable[..., Any]


@contextmanager
def hooked(*hooks: tuple[type, str, Method]) -> Iterator[None]:
    """Each hook gets the bound method, and then its arguments."""
    with ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), hook)))
        yield


def _around(method: Method, hook: Method) -> Method:
    return lambda self, /, *args, **kwargs: hook(method.__get__(self), *args, **kwargs)
