"""Stands in for vLLM's launcher, without its compiling ahead of time."""

from collections.abc import Callable
from typing import Any

DispatchSpec = tuple[tuple[int, ...], dict[str, Any]]
TritonWarmupTensor = None


def triton_kernel_dispatcher_with_warmup(kernel: Any, **_warmup: Any) -> Callable[..., Any]:
    def decorate(dispatch: Callable[..., DispatchSpec]) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            grid, arguments = dispatch(*args, **kwargs)
            kernel[grid](**arguments)

        return launch

    return decorate
