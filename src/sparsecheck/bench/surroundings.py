"""What a part of the benchmark needs round it: a clean process, a GPU, empty caches or files."""

import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sparsecheck.run.workers.gpus import visible_gpus
from sparsecheck.spec.errors import UnavailableError

Answer = TypeVar("Answer")
SPAWN = multiprocessing.get_context("spawn")
_CACHES = "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"


def alone(function: Callable[..., Answer], *arguments: Any) -> Answer:
    """In a new process, so that it inherits no memory, threads or CUDA context, and leaves none."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def require_gpu() -> None:
    if not visible_gpus():
        raise UnavailableError("it needs a GPU")


def require_packages(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UnavailableError(f"{package} is not installed")


@contextmanager
def empty_caches() -> Iterator[tuple[Path, dict[str, str]]]:
    """A scratch folder, and an environment in which nothing has been compiled yet."""
    with tempfile.TemporaryDirectory(prefix="sparsecheck-bench-") as folder:
        yield Path(folder), os.environ | {name: f"{folder}/{name.lower()}" for name in _CACHES}


def in_checkout(path: str) -> Path:
    if not Path(path).is_file():
        raise UnavailableError(f"it needs {path}: run it in a checkout of sparsecheck")
    return Path(path).resolve()


def in_upstream(path: str, variable: str = "SPARSECHECK_UPSTREAM") -> Path:
    folder = os.environ.get(variable)
    if not folder or not Path(folder, path).is_file():
        raise UnavailableError(f"it needs {path}: set {variable} to TileLang's examples/")
    return Path(folder, path)
