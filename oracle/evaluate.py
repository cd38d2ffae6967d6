"""The truth of any case."""

import functools
from collections.abc import Callable

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.case import Case
from sparsecheck.spec.registry import gathered
from sparsecheck.spec.threads import spare_threads

_TRUTHS: dict[str, Callable[[Case, int], Truth]] = gathered(f"{__package__}.operators", "TRUTHS")


def evaluate(case: Case, threads: int | None = None) -> Truth:
    """The operator's results, with gradients only if the case has a grad_out.

    They are the same, bit for bit, for any number of threads. By default only a sampled case
    takes several.
    """
    threads = threads or (spare_threads() if case.sample else 1)
    _keep_freed_memory()
    with one_blas_thread(), np.errstate(under="ignore"):
        return _TRUTHS.get(case.op, evaluate_attention)(case, threads)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block freed so far. With less, tiles fault in new pages."""
    np.empty(31 * 2**20, np.uint8)
