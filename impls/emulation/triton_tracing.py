"""Note where an interpreted Triton kernel strays or makes a NaN, and undo that on request."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter

from sparsecheck.impls.emulation.hooking import Method, hooked
from sparsecheck.impls.emulation.triton_arguments import Arguments
from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.poison import is_poison
from sparsecheck.spec.sites import Event, Line, Site, Undoing, place_of_call, sentence

Handle = Any  # the interpreter's: `data` is an array, and `dtype` is Triton's
_ELEMENTWISE = (
    *("binary_op", "unary_op", "cast_impl", "create_fp_to_fp", "create_fma", "create_rsqrt"),
    "create_extern_elementwise",
)
_HELD_AS_BYTES = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
_NOT_THE_KERNEL = tuple(f"{Path(file).parent}/" for file in (triton.__file__, __file__))


@contextmanager
def tracing(undoing: Undoing, is_input: Callable[[Tensor], bool]) -> Iterator[dict[Site, str]]:
    """Gives a sentence for each site, in the order in which they are first met."""
    tracer, builder = _Tracer(undoing, is_input), interpreter.InterpreterBuilder
    with hooked(
        (interpreter.GridExecutor, "__call__", tracer.launch),
        (builder, "create_masked_load", tracer.load),
        (builder, "create_masked_store", tracer.store),
        (builder, "create_atomic_rmw", tracer.atomic),
        (builder, "create_dot", tracer.dot),
        (interpreter.ReduceOps, "sum", tracer.sum),
        *((builder, name, tracer.elementwise) for name in _ELEMENTWISE),
    ):
        yield tracer.sites


class _Tracer:
    def __init__(self, undoing: Undoing, is_input: Callable[[Tensor], bool]) -> None:
        self.sites: dict[Site, str] = {}
        self._undoing, self._is_input = undoing, is_input
        self._arguments = Arguments({}, is_input)

    def launch(self, execute: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(execute.__self__.arg_names, args, strict=False)) | kwargs
        self._arguments = Arguments(named, self._is_input)
        return execute(*args, **kwargs)

    def load(self, load: Method, pointers: Handle, mask: Handle, *rest: Any, **named: Any) -> Any:
        stray, allowed = self._checked(Event.STRAY_READ, pointers, mask)
        loaded = load(pointers, allowed, *rest, **named)
        if (values := _floats(loaded)) is not None:
            is_nan = np.isnan(values) & _lanes(mask) & ~stray
            if is_nan.any():
                name = self._arguments.name_at(pointers.data[is_nan][0])
                what = "memory that was never written" if is_poison(values[is_nan]).all() else "NaN"
                self._replace(Event.NAN_READ, f"reads {what} in {name}", loaded, is_nan)
        return _with_ones(loaded, stray) if allowed is not mask else loaded

    def store(
        self, store: Method, pointers: Handle, values: Handle, mask: Handle, *rest: Any
    ) -> Any:
        return store(pointers, values, self._checked(Event.STRAY_WRITE, pointers, mask)[1], *rest)

    def atomic(
        self, update: Method, kind: Any, pointers: Handle, values: Handle, mask: Handle, *rest: Any
    ) -> Any:
        _, allowed = self._checked(Event.STRAY_WRITE, pointers, mask)
        return update(kind, pointers, values, allowed, *rest)

    def elementwise(self, compute: Method, *args: Any) -> Any:
        flat = itertools.chain.from_iterable(a if isinstance(a, list) else [a] for a in args)
        operands = [each for each in flat if isinstance(each, interpreter.TensorHandle)]
        result = compute(*args)
        self._examine(result, lambda test: [_where(test, each) for each in operands])
        return result

    def dot(self, multiply: Method, left: Handle, right: Handle, addend: Handle, *rest: Any) -> Any:
        def fed(test: Method) -> list[Any]:
            rows = _where(test, left).any(axis=-1, keepdims=True)
            return [rows, _where(test, right).any(axis=-2, keepdims=True), _where(test, addend)]

        self._examine(result := multiply(left, right, addend, *rest), fed)
        return result

    def sum(self, add: Any, terms: Any) -> Any:
        result, axis = add(terms), add.__self__.axis
        shape = result.handle.data.shape
        self._examine(
            result.handle, lambda test: [_where(test, terms.handle).any(axis).reshape(shape)]
        )
        return result

    def _checked(self, event: Event, pointers: Handle, mask: Handle) -> tuple[Flags, Handle]:
        """The stray lanes of an access, and the mask to make it with."""
        is_read, lanes, addresses = event is Event.STRAY_READ, _lanes(mask), pointers.data
        stray = lanes & ~self._arguments.are_elements(addresses, of_inputs=is_read)
        if stray.any():
            if is_read and not self._arguments.are_allocated(addresses[stray]):
                event = Event.WILD_READ
            where = self._arguments.whereabouts(addresses[stray], addresses[lanes | stray])
            if self._undoes(event, f"{'reads' if is_read else 'writes'} {where}"):
                mask = interpreter.TensorHandle(lanes & ~stray, triton.language.int1)
        return stray, mask

    def _examine(self, result: Handle, fed: Callable[[Method], list[Flags]]) -> None:
        """`fed` says, for each operand, which elements of the result met one that passes a test."""
        if (values := _floats(result)) is None or np.isfinite(values).all():
            return
        for event, deed, test in (
            (Event.NAN, "makes a NaN", np.isnan),
            (Event.INFINITY, "makes an infinity", np.isinf),
        ):
            is_new = test(values)
            for inherited in fed(test) if is_new.any() else ():
                is_new = is_new & ~inherited
            if is_new.any():
                self._replace(event, deed, result, is_new)

    def _replace(self, event: Event, deed: str, result: Handle, elements: Flags) -> None:
        if self._undoes(event, deed):
            _with_ones(result, elements)

    def _undoes(self, event: Event, deed: str) -> bool:
        """Notes the event, and says whether to undo it."""
        if not (stack := _kernel_stack()):
            return False
        site = Site(event, place_of_call(stack))
        if site not in self.sites:
            self.sites[site] = sentence(stack, deed)
        return self._undoing.covers(site)


def _kernel_stack() -> list[Line]:
    """From the innermost line out to the launch."""
    stack = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code is _Tracer.launch.__code__:
            break
        if not code.co_filename.startswith(_NOT_THE_KERNEL) and code.co_name != "<lambda>":
            stack.append((code.co_filename, line))
    return stack


def _lanes(mask: Handle) -> Flags:
    """Block pointers and descriptors have a bare array for a mask."""
    return np.asarray(mask.data, bool)


def _floats(handle: Handle) -> NDArray[Any] | None:
    values: NDArray[Any] = np.asarray(handle.data)
    if fp8 := _HELD_AS_BYTES.get(handle.dtype.name):
        values = values.view(fp8)
    return values if fp8 or values.dtype.kind == "f" else None


def _where(test: Method, handle: Handle) -> Flags:
    values = _floats(handle)
    return np.zeros(handle.data.shape, bool) if values is None else np.asarray(test(values))


def _with_ones(handle: Handle, elements: Flags) -> Handle:
    handle.data = np.array(handle.data)  # it may share its operand's
    values = _floats(handle)
    (handle.data if values is None else values)[elements] = 1
    return handle
