"""Make unedited Triton kernels run in Triton's interpreter, and keep bfloat16 out of it."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import Version

from sparsecheck.impls.emulation.provenance import INTERPRETER, NoBfloat16Error, note_emulator


def redirect(triton: Any) -> None:
    """Patch a Triton that was imported in interpreter mode, for the whole process."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, driver, interpreter

    allow_run_time_ranges()
    execute = interpreter.GridExecutor.__call__

    @functools.wraps(execute)
    def checked_execute(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_emulator(INTERPRETER)
        # The interpreter multiplies bfloat16 bit patterns as integers, without an error.
        if any(getattr(a, "dtype", None) is torch.bfloat16 for a in (*args, *kwargs.values())):
            raise NoBfloat16Error(f"the {INTERPRETER} has no bfloat16")
        return execute(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = checked_execute
    # Kernels ask the driver for their target, and the autotuner asks it for a clock.
    autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
    triton.autotune = _without_disk_cache(triton.autotune)
    target = GPUTarget("cpu", 0, 32)
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))


@functools.cache
def allow_run_time_ranges() -> None:
    """Triton 3.6 makes a loop's bound with int(array), which numpy refuses from 2.4 on."""
    import triton
    from triton.runtime import interpreter

    if Version(triton.__version__).release >= (3, 7):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # the scope restores it

    interpreter._patch_lang_tensor = with_index


def _without_disk_cache(autotune: Callable[..., Any]) -> Callable[..., Any]:
    def uncached(configs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return autotune(configs, *args, **{**kwargs, "cache_results": False})

    return uncached
