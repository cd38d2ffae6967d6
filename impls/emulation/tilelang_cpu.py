"""TileLang's CPU target, for our kernels and for unedited ones written for a GPU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from sparsecheck.impls.emulation.provenance import CPU_TARGET, NoBfloat16Error, note_emulator
from sparsecheck.spec.errors import UnavailableError


def compile_for_cpu(program: Any, out_idx: Any = None, *, add_guards: bool = True) -> Any:
    import tilelang

    with tilelang.tvm.target.Target("c"):
        return tilelang.compile(
            program,
            out_idx=out_idx,
            target="c",
            target_host="c",
            execution_backend="cython",
            pass_configs={
                "tirx.disable_vectorize": True,
                "tl.disable_safe_memory_legalize": not add_guards,
            },
            compile_flags=["-O2"],
        )


def serial_loops(*extents: Any, **hints: Any) -> Any:
    """What T.Parallel means on the CPU."""
    import tilelang.language as T

    return T.serial(extents[0]) if len(extents) == 1 else T.grid(*extents)


def redirect(tilelang: Any) -> None:
    """Send `tilelang.jit` and `tilelang.compile` to the CPU target, for the whole process."""
    language, compile_as_asked = tilelang.language, tilelang.compile

    def local(shape: Any, dtype: Any, *scope: Any, **options: Any) -> Any:
        return language.alloc_local(shape, dtype)

    def compile_here(func: Any, out_idx: Any = None, **options: Any) -> Any:
        if options.get("target") == "c":
            return compile_as_asked(func, out_idx=out_idx, **options)
        return _cpu_kernel(func, out_idx)

    language.alloc_shared = language.alloc_fragment = local
    language.Parallel = serial_loops
    tilelang.jit, tilelang.compile = _jit, compile_here
    tilelang.autotune = tilelang.autotuner.autotune = _with_first_config


def _with_first_config(*, configs: Any, **timing: Any) -> Callable[..., Any]:
    def tuned(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        first = (configs(*args, **kwargs) if callable(configs) else configs)[0]
        given = inspect.signature(factory).bind_partial(*args, **kwargs).arguments
        return factory(*args, **kwargs, **{n: x for n, x in first.items() if n not in given})

    return lambda factory: functools.partial(tuned, factory)


def _jit(factory: Callable[..., Any] | None = None, out_idx: Any = None, **gpu_options: Any) -> Any:
    if factory is None:
        return functools.partial(_jit, out_idx=out_idx)

    @functools.cache
    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> Any:
        if any(hasattr(argument, "data_ptr") for argument in (*args, *kwargs.values())):
            raise UnavailableError("without a GPU, @tilelang.jit must wrap a kernel factory")
        return _cpu_kernel(factory(*args, **kwargs), out_idx)

    return build


def _cpu_kernel(program: Any, out_idx: Any) -> Callable[..., Any]:
    if any(str(buffer.dtype) == "bfloat16" for buffer in program.buffer_map.values()):
        raise NoBfloat16Error(f"the {CPU_TARGET} has no bfloat16")
    try:
        kernel = compile_for_cpu(program, out_idx)
    except Exception as error:
        # The kernel was written for a GPU, so this is no refusal of its own.
        raise UnavailableError(f"the {CPU_TARGET} cannot compile it: {error}") from error

    def launch(*arguments: Any) -> Any:
        note_emulator(CPU_TARGET)
        return kernel(*arguments)

    return launch
