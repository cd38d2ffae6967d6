"""Stands in for SGLang's server settings, at their defaults."""

from types import SimpleNamespace

from sglang.kernels.arch import current_arch


def get_platform() -> SimpleNamespace:
    return SimpleNamespace(is_sm90=current_arch().is_sm(9, 0))


def get_exec() -> SimpleNamespace:
    return SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
