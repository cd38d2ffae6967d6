"""Keep a blindly edited kernel from stray accesses, endless loops and side effects."""

import functools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparsecheck.impls.emulation.hooking import Method, hooked
from sparsecheck.run.stopping import raise_time_limit

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_SIDE_EFFECTS = (
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"),
    *("os.chmod", "os.chown", "os.kill", "os.system", "os.exec", "os.posix_spawn", "os.fork"),
    *("shutil.", "subprocess.", "socket."),
)
_contained: list[bool] = []


class ContainedError(PermissionError):
    pass


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    """Raises TimeLimit. The seconds are the processor's, so a busy machine changes no answer."""
    signal.signal(signal.SIGPROF, raise_time_limit)
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def contained(*, is_edited: bool) -> Iterator[None]:
    from triton.language import int1
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    from sparsecheck.impls.emulation.triton_arguments import tensors_in

    edges = [np.zeros(0, np.uint64)]

    def launch(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        storages = (tensor.untyped_storage() for tensor in tensors_in((*args, *kwargs.values())))
        extents = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}
        edges[0] = np.array(sorted(extents), np.uint64).ravel()
        return method(*args, **kwargs)

    def wild(pointers: Any, mask: Any) -> Any:
        if not (addresses := pointers.data[lanes := np.asarray(mask.data, bool)]).size:
            return None
        low, high = edges[0].searchsorted((addresses.min(), addresses.max()), "right")
        if low == high and low % 2:
            return None
        return lanes & (edges[0].searchsorted(pointers.data, "right") % 2 == 0)

    def load(method: Method, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        """Right kernels also read past an allocation, and discard it."""
        if (lanes := wild(pointers, mask)) is not None:
            mask = TensorHandle(np.asarray(mask.data, bool) & ~lanes, int1)
        return method(pointers, mask, *rest, **named)

    def store(method: Method, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if np.any(wild(pointers, mask)):
            raise ContainedError("it writes outside its tensors")
        return method(pointers, values, mask, *rest)

    def atomic(method: Method, kind: Any, *rest: Any) -> Any:
        return store(functools.partial(method, kind), *rest)

    with hooked(
        (GridExecutor, "__call__", launch),
        (InterpreterBuilder, "create_masked_load", load),
        (InterpreterBuilder, "create_masked_store", store),
        (InterpreterBuilder, "create_atomic_rmw", atomic),
    ):
        _refuse_side_effects()
        _contained.append(is_edited)
        try:
            yield
        finally:
            _contained.pop()


@functools.cache
def _refuse_side_effects() -> None:
    """An edit may turn on a launcher's dump, or its clearing of a cache."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if not any(_contained):
            return
        if event.startswith(_SIDE_EFFECTS) or (event == "open" and arguments[2] & _WRITING):
            raise ContainedError(f"an edited kernel may not use {event}")

    sys.addaudithook(audit)
