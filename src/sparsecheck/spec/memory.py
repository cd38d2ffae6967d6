"""Refuse work that cannot fit in memory before it is allocated, and spend none on zeros."""

import contextlib
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

_ALWAYS_FITS = 2**29  # bytes; below it, nothing is looked up
_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory_shortfall(what: str, needed: int) -> str:
    """Empty if `needed` bytes fit."""
    if needed <= _ALWAYS_FITS or needed <= (limit := memory_limit()):
        return ""
    return (
        f"{what} is too large: it needs about {needed // 2**30 + 1:,} GiB of memory, "
        f"and the limit here is {limit / 2**30:,.1f} GiB"
    )


def memory_limit() -> int:
    """What is available now, or a container's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for file in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(Path(file).read_text()))
    return min(limits)


def mostly_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Only the small pages that are written take memory. `np.zeros` would ask for huge ones."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, max(1, size * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, size).reshape(shape)
