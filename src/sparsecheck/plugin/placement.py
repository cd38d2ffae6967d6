"""Spread xdist's workers over the visible GPUs, and start no more than their memory holds."""

import os
import sys
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from sparsecheck.run.workers.gpus import visible_gpus, worker_slots

_ORDINAL = "SPARSECHECK_WORKER"  # its number among the workers on its machine
_THREAD_COUNTS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


def has_opted_in(config: pytest.Config) -> bool:
    """Other suites in the same environment keep their workers, and all of their GPUs."""
    flags = config.known_args_namespace.sparsecheck_profile, config.getini("sparsecheck_profile")
    return any(flags)


def take_place() -> None:
    """Give this worker, and what it starts, one GPU and one thread. It acts once."""
    if _ORDINAL not in os.environ:
        return
    ordinal = int(os.environ.pop(_ORDINAL))
    _keep_to_one_thread()
    if slots := worker_slots(visible_gpus(), ordinal + 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = slots[ordinal % len(slots)]


def _keep_to_one_thread() -> None:
    """Containers set these to all their cores, which each worker would then take."""
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
    if "numpy" in sys.modules:  # another plugin has loaded it, and its pool has read them already
        from threadpoolctl import threadpool_limits

        threadpool_limits(1)


@pytest.hookimpl(hookwrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, Any]:
    outcome = yield
    if has_opted_in(config) and "PYTEST_XDIST_AUTO_NUM_WORKERS" not in os.environ:
        cores = outcome.get_result()
        outcome.force_result(len(worker_slots(visible_gpus(), cores)) or cores)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs: Sequence[Any]) -> None:
    started: Counter[str] = Counter()
    for spec in specs:
        machine = spec.ssh or (spec.socket or "").rpartition(":")[0] or spec.via or ""
        spec.env[_ORDINAL] = str(started[machine])
        started[machine] += 1
