"""Spread xdist's workers over the visible GPUs, and start no more than their memory holds."""

import os
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from sparsecheck.gpus import visible_gpus, worker_slots

_ORDINAL = "SPARSECHECK_WORKER"  # its number among the workers on its machine


def has_opted_in(config: pytest.Config) -> bool:
    """Other suites in the same environment keep their workers, and all of their GPUs."""
    flags = config.known_args_namespace.sparsecheck_profile, config.getini("sparsecheck_profile")
    return any(flags)


def take_place() -> None:
    """Give this worker, and what it starts, one GPU and one thread. It acts once."""
    if _ORDINAL not in os.environ:
        return
    ordinal = int(os.environ.pop(_ORDINAL))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if slots := worker_slots(visible_gpus(), ordinal + 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = slots[ordinal % len(slots)]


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
