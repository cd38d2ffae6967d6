"""Stands in for FlagGems' launcher and tuner. The first configuration is taken."""

from collections.abc import Callable
from typing import Any

import triton


def libentry() -> Callable[[Any], Any]:
    return lambda kernel: kernel


def libtuner(configs: list[triton.Config], key: list[str]) -> Any:
    return triton.autotune(configs[:1], key)
