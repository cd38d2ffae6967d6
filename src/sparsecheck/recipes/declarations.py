"""A mistake in one adapter's declaration names its line, and spares the rest of its file."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sparsecheck.spec.errors import InputError

_PACKAGE = f"{Path(__file__).parents[1]}/"
_IS_LOADING = ContextVar("is_loading", default=False)


class DeclarationError(InputError):
    """It concerns one adapter only."""


@contextmanager
def loading_kernels() -> Iterator[None]:
    token = _IS_LOADING.set(True)
    try:
        yield
    finally:
        _IS_LOADING.reset(token)


def postponed(error: InputError) -> DeclarationError:
    """To be raised once its adapter is asked for. In a user's own program, it is raised now."""
    if not _IS_LOADING.get():
        raise error
    if isinstance(error, DeclarationError):
        return error
    frame = next(
        f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_PACKAGE)
    )
    return DeclarationError(f"{frame.filename}:{frame.lineno}: {error}")
