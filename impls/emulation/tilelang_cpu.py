"""TileLang's CPU target, for our kernels and for unedited ones written for a GPU."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from sparsecheck.impls.emulation.provenance import CPU_TARGET, note_emulator
from sparsecheck.impls.emulation.tilelang_rounding import tensor_ir
from sparsecheck.impls.emulation.tilelang_widening import Widened
from sparsecheck.spec.errors import UnavailableError

_REDUCTIONS = "reduce_max", "reduce_min", "reduce_sum", "reduce_absmax", "reduce_abssum"
_HINTS = (
    *("annotate_layout", "use_swizzle", "sync_threads", "wait_wgmma", "fence_proxy_async"),
    *("set_max_nreg", "no_set_max_nreg", "disable_warp_group_reg_alloc"),
    *("annotate_producer_reg_dealloc", "annotate_consumer_reg_alloc"),
)
# Here one thread does a whole block's work, so these would give a wrong result without an error.
_OF_SINGLE_THREADS = "thread_binding", "get_thread_binding", "get_thread_bindings", "ws"
_OPTIONS_IN_A_PROGRAM = (
    "out_idx",
    "pass_configs",
    "compile_flags",
)  # the eager style puts them there


def compile_for_cpu(program: Any, out_idx: Any = None, *, add_guards: bool = True) -> Any:
    import tilelang

    passes = {"tirx.disable_vectorize": True, "tl.disable_safe_memory_legalize": not add_guards}
    try:
        with tilelang.tvm.target.Target("c"):
            return tilelang.compile(
                program,
                out_idx=out_idx,
                target="c",
                target_host="c",
                execution_backend="cython",
                pass_configs=passes,
                compile_flags=["-O2", "-fno-strict-aliasing"],  # `reinterpret` casts a pointer
            )
    except Exception as error:
        # The kernel was written for a GPU, so this is no refusal of its own.
        raise UnavailableError(f"the {CPU_TARGET} cannot compile it: {error}") from error


def serial_loops(*extents: Any, **hints: Any) -> Any:
    """What T.Parallel means on the CPU."""
    import tilelang.language as T

    return T.serial(extents[0]) if len(extents) == 1 else T.grid(*extents)


def redirect(tilelang: Any) -> None:
    """Send whatever TileLang compiles to the CPU target, for the whole process."""
    jit: Any = sys.modules["tilelang.jit"]  # the attribute of that name is the decorator
    build = jit.cached

    def build_for_cpu(func: Any, out_idx: Any, **options: Any) -> Any:
        if options.get("target") == "c":
            return build(func=func, out_idx=out_idx, **options)
        return _CpuKernel(func, out_idx)

    jit.cached = build_for_cpu
    tilelang.autotuner.tuner.AutoTuneImpl.__call__ = _with_first_config
    _make_serial(tilelang.language)


def _make_serial(language: Any) -> None:
    def local(shape: Any, dtype: Any, *scope: Any, **options: Any) -> Any:
        return language.alloc_local(shape, dtype)

    def in_one_dtype(
        reduce: Callable[..., Any], buffer: Any, out: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(buffer, "dtype", out.dtype) != out.dtype:
            narrow, buffer = buffer, local(buffer.shape, out.dtype)
            language.evaluate(language.copy(narrow, buffer))
        return reduce(buffer, out, *args, **kwargs)

    def unavailable(name: str, *args: Any, **kwargs: Any) -> None:
        raise UnavailableError(f"it needs a GPU: the {CPU_TARGET} has no threads for T.{name}")

    language.alloc_shared = language.alloc_fragment = local
    language.Parallel, language.wgmma_gemm = serial_loops, language.gemm
    for name in _REDUCTIONS:
        setattr(language, name, functools.partial(in_one_dtype, getattr(language, name)))
    for name in _HINTS:
        setattr(language, name, lambda *args, **kwargs: None)
    for name in _OF_SINGLE_THREADS:
        setattr(language, name, functools.partial(unavailable, name))


def _with_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """The first that the kernel does not reject, as the autotuner passes over those."""
    jitted = tuner.jit_impl
    call = jitted.compile if kwargs.pop("__return_kernel", False) else jitted
    unset = (
        jitted.signature.parameters.keys()
        - jitted.signature.bind_partial(*args, **kwargs).arguments
    )
    configs = tuner.configs(*args, **kwargs) if callable(tuner.configs) else tuner.configs
    *others, last = ({name: config[name] for name in unset & config.keys()} for config in configs)
    for config in others:
        with contextlib.suppress(AssertionError, ValueError):
            return call(*args, **kwargs, **config)
    return call(*args, **kwargs, **last)


def _overrun_tile(program: Any) -> str:
    """A fragment that is declared too short can work on a GPU, where each thread holds its part."""
    tir = tensor_ir()

    def within(statement: Any, kind: str) -> list[Any]:
        nodes: list[Any] = []
        tir.stmt_functor.post_order_visit(statement, nodes.append)
        return [node for node in nodes if type(node).__name__ == kind]

    for loop in within(program.body, "For"):
        for store in [] if within(loop.body, "IfThenElse") else within(loop.body, "BufferStore"):
            for index, size in zip(store.indices, store.buffer.shape, strict=True):
                is_long = getattr(loop.extent, "value", 0) > getattr(size, "value", math.inf)
                if is_long and index.same_as(loop.loop_var) and store.buffer.scope() == "local":
                    return f"the tile {store.buffer.name}"
    return ""


class _CpuKernel:
    """It stands for a `JITKernel`."""

    def __init__(self, program: Any, out_idx: Any) -> None:
        for name in _OPTIONS_IN_A_PROGRAM:
            program = program.without_attr(f"tilelang_{name}")
        if name := _overrun_tile(program):
            raise UnavailableError(f"it needs a GPU: the {CPU_TARGET} would write past {name}")
        widened = Widened(program)
        self._kernel = compile_for_cpu(widened.program, out_idx)
        self._launch = functools.partial(widened.launch, self._kernel)

    def __call__(self, *arguments: Any) -> Any:
        note_emulator(CPU_TARGET)
        return self._launch(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)
