"""See each call of one function, and judge those that are chosen. It never raises in the model."""

import functools
import inspect
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsecheck.files.case_file import Origin
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import OUR_FAULT, Backend
from sparsecheck.watching.aside import Aside
from sparsecheck.watching.call import Judgement
from sparsecheck.watching.capture import Capture
from sparsecheck.watching.choosing import Chooser
from sparsecheck.watching.dialects import Arguments, dialect_of
from sparsecheck.watching.interception import RAISED, Ending, Function
from sparsecheck.watching.layers import Layers
from sparsecheck.watching.log import Log
from sparsecheck.watching.obstacles import (
    CAPTURED,
    COMPILED,
    is_capturing,
    obstacle_among,
    unnoticed,
)
from sparsecheck.watching.orders import Orders
from sparsecheck.watching.reading import Reader
from sparsecheck.watching.tap import Entrance, Tap

Answer = TypeVar("Answer")
_MOST_REASONS = 20
ASIDE = ("cuda",)  # on these devices a model leaves the cores idle


class Watcher:
    def __init__(self, orders: Orders, function: Function, began: float) -> None:
        """`began` is on the clock of `time.perf_counter`."""
        dialect = dialect_of(orders.like)
        self._orders, self._reader = orders, Reader(dialect, function, orders.knobs)
        self._conventions = dialect.conventions
        if dialect.like == "sdpa" and inspect.isbuiltin(inspect.unwrap(function)):
            self._conventions = replace(self._conventions, empty_out="any")  # its back ends differ
        self._conventions = self._conventions.override(orders.conventions)
        ref = KernelRef(_replayable(orders), dialect.like, op=dialect.preset.op)
        assumed = dialect_of(dialect.like).conventions
        self.log = Log(ref, assumed, Path(orders.out), orders.started)
        self._layers, self._chooser = Layers(), Chooser(orders.every or 1, orders.cap, began)
        self._awaiting: dict[Capture, weakref.ref[Tap] | None] = {}  # their verdicts
        self._abandoned: deque[Capture] = deque()  # their graphs were freed with no backward
        self._aside: Aside | None = None
        self._pending: deque[tuple[Future[Judgement], Capture]] = deque()  # they were put aside
        self._is_closing = False
        self._turns, self._process = 0, os.getpid()
        self._lock = threading.RLock()  # on a GPU, autograd has threads of its own

    def start(self) -> None:
        """All the time until now went into setting up."""
        self._chooser.spent = self._chooser.elapsed

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        if os.getpid() != self._process:  # such as a forked data loader
            return None
        return self._guarded(lambda: self._begin(args, kwargs))

    def close(self, how: str, traced: int) -> None:
        """Calls whose backward never came are judged without it."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_closing = True  # at exit no thread can be started
            for capture, reference in list(self._awaiting.items()):
                if tap := reference and reference():
                    tap.remove()
                self._judge(capture, None)
            try:
                self._collect(waits=True)
            finally:
                if self._aside:
                    self._aside.close()
            watched = self.log.watched
            watched.calls += traced
            watched.not_judged.update([COMPILED] * traced)
            watched.seconds, watched.spent = self._chooser.elapsed, self._chooser.spent
            self.log.close(how)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        if (place := self._layers.here()) is None:
            return None
        self.log.watched.calls += 1
        named = self._reader.named(args, kwargs)
        if reason := obstacle_among(named.values()) or self._reader.obstacle(named):
            raise InputError(reason)
        while self._abandoned:
            self._judge(self._abandoned.popleft(), None)
        self._collect(waits=False)
        tensors = [value for value in named.values() if isinstance(value, Tensor)]
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_busy = bool(self._pending)
        if not self._chooser.chooses((place.layer, learns), _shape_of(named), place.step, is_busy):
            return None
        self._turns += 1
        turn = None if math.isinf(self._orders.cap) else self._turns - 1
        origin = Origin(*place, self.log.watched.rank)
        conventions = self._conventions_for(tensors)
        try:
            capture = unnoticed(lambda: Capture(self._reader, named, conventions, origin, turn))
            entrance = capture.entrance(learns)
        except BaseException:
            self._chooser.settle()
            raise
        self._awaiting[capture] = None
        return functools.partial(self._end, capture, entrance, named)

    def _end(
        self, capture: Capture, entrance: Entrance | None, named: Arguments, returned: Any
    ) -> None:
        def tapped() -> bool:
            results = self._reader.results(returned, named)
            unnoticed(lambda: capture.take(results))
            ends = {n: x for n, x in results.items() if isinstance(x, Tensor) and x.requires_grad}
            if entrance is None or "out" not in ends:
                return False
            keep = functools.partial(self._keep, capture)
            tap = Tap(entrance, ends, keep, functools.partial(self._judge, capture))
            self._awaiting[capture] = weakref.ref(tap, lambda _: self._abandoned.append(capture))
            return True

        is_tapped = None if returned is RAISED else self._guarded(tapped)
        if is_tapped is None:
            self._drop(capture)
        elif not is_tapped:
            self._judge(capture, None)

    def _keep(self, capture: Capture, name: str, grad: Tensor) -> Tensor | None:
        def kept() -> Tensor:
            if reason := obstacle_among([grad]):
                raise InputError(reason)
            copy: Tensor = unnoticed(lambda: capture.keep(name, grad))
            return copy

        if capture not in self._awaiting:
            return None
        if (copy := self._guarded(kept)) is None:
            self._drop(capture)
        return copy

    def _drop(self, capture: Capture, seconds: float | None = None) -> None:
        with self._lock:
            if capture in self._awaiting:
                del self._awaiting[capture]
                capture.release()
                self._chooser.settle(seconds)

    def _judge(self, capture: Capture, tap: Tap | None) -> None:
        def judge() -> None:
            call = unnoticed(lambda: capture.call(tap))
            if capture.is_small and capture.device.type in ASIDE and not self._is_closing:
                aside = self._aside = self._aside or Aside()
                self._pending.append((unnoticed(lambda: aside.submit(call)), capture))
            else:
                self._record(unnoticed(call.judged), capture)

        with self._lock:
            if capture not in self._awaiting:
                return
            if is_capturing():
                self._note(CAPTURED)
                self._drop(capture)
                return
            capture.wait()  # off the clock: the device is doing the model's work
            began = time.perf_counter()
            self._guarded(judge)
            self._drop(capture, time.perf_counter() - began)

    def _collect(self, *, waits: bool) -> None:
        """In the order of the calls."""
        while self._pending and (waits or self._pending[0][0].done()):
            future, capture = self._pending.popleft()
            self._guarded(lambda: self._record(future.result(), capture))  # noqa: B023

    def _record(self, judgement: Judgement, capture: Capture) -> None:
        case, verdict, left_out = judgement
        for reason in left_out:
            self._note(reason)
        if zeros := [name for name, found in verdict.comparisons.items() if found.unjudged]:
            self._note(f"{', '.join(zeros)}, since zeros would pass on those inputs")
        self.log.add(case, replace(verdict, backend=Backend(capture.device.type)), capture.origin)

    def _guarded(self, work: Callable[[], Answer]) -> Answer | None:
        """On the clock. None if it fails, and the call then counts as not judged."""
        with self._lock:
            began, spent = time.perf_counter(), self._chooser.spent
            try:
                return work()
            except InputError as error:
                self._note(str(error))
            except (MemoryError, torch.OutOfMemoryError):
                self._note("there was too little memory")
            except Exception as error:
                self._note(f"{OUR_FAULT}: {error!r}")
            finally:
                self._chooser.spent = spent + time.perf_counter() - began
            return None

    def _note(self, reason: str) -> None:
        reasons = self.log.watched.not_judged
        is_listed = reason in reasons or len(reasons) < _MOST_REASONS
        reasons[reason if is_listed else "other reasons"] += 1

    def _conventions_for(self, tensors: list[Tensor]) -> Conventions:
        """A program that has told torch to use TF32 has declared that."""
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if allows_tf32 and tensors[0].is_cuda and "float32_matmul" not in self._orders.conventions:
            return replace(self._conventions, float32_matmul="tf32")
        return self._conventions


def _shape_of(named: Arguments) -> Hashable:
    """All that may choose a kernel's path, short of the tensors' values."""
    return tuple(
        (x.shape, x.dtype, x.requires_grad) if isinstance(x, Tensor) else x
        for x in named.values()
        if x is None or isinstance(x, Tensor | bool | int | float | str)
    )


def _replayable(orders: Orders) -> str:
    """Another process has another `__main__`."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return f"{script}:{orders.name}" if orders.source == "__main__" and script else orders.function
