"""The truth of any case."""

import functools

import numpy as np
from threadpoolctl import ThreadpoolController

from sparsecheck.oracle.pooling import evaluate_pooling
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.case import Case

_NOT_ATTENTION = {"pooling": evaluate_pooling}


def evaluate(case: Case) -> Truth:
    """The operator's results, with gradients only if the case has a grad_out."""
    # The tiles are too small to gain from BLAS threads, which would only fight other workers.
    with _thread_pools().limit(limits=1, user_api="blas"), np.errstate(under="ignore"):
        return _NOT_ATTENTION.get(case.op, evaluate_attention)(case)


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
