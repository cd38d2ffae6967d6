"""Compile the TileLang kernels: for this GPU, for the CPU, or for Hopper without a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import tilelang

from sparsecheck.impls.emulation.compile_only import hopper_target
from sparsecheck.impls.emulation.tilelang_cpu import compile_for_cpu
from sparsecheck.impls.tilelang.backward import key_gradient_kernel, query_gradient_kernel
from sparsecheck.impls.tilelang.config import Config
from sparsecheck.impls.tilelang.forward import forward_kernel

_GPU_PASSES = {
    # The kernels guard their own accesses, and added guards would hide a missing one.
    "tl.disable_safe_memory_legalize": True,
    # Exact exp2 spends three more instructions on subnormals, whose flushing the tolerance allows.
    "tl.enable_fast_math": True,
}


def _gpu_passes(config: Config) -> dict[str, bool]:
    return _GPU_PASSES | {"tl.disable_warp_specialized": not config.specializes}


@functools.cache
def compiled(factory: Callable[[Config], Any], config: Config) -> Any:
    if config.on_gpu:
        return tilelang.compile(factory(config), target="cuda", pass_configs=_gpu_passes(config))
    return compile_for_cpu(factory(config), add_guards=False)


def compile_for_hopper(dtype: str, head_dim: int, value_dim: int, block_size: int) -> list[str]:
    """Build each kernel's sm_90a cubin with nvcc, and return its CUDA source."""
    config = Config(dtype, head_dim, value_dim, block_size, on_gpu=True)
    return [
        tilelang.compile(
            factory(config),
            target=hopper_target(tilelang),
            execution_backend="tvm_ffi",
            pass_configs=_gpu_passes(config),
        ).get_kernel_source()
        for factory in (forward_kernel, query_gradient_kernel, key_gradient_kernel)
    ]
