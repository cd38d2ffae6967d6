"""The truth of any case. The rest of the oracle sees only its problem, rounding and sample."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.devices import HOST, Device
from sparsecheck.oracle.dsa import evaluate_dsa
from sparsecheck.oracle.indexer import evaluate_indexer
from sparsecheck.oracle.merge import evaluate_merge
from sparsecheck.oracle.nsa_full import evaluate_full_nsa
from sparsecheck.oracle.pooling import evaluate_pooling
from sparsecheck.oracle.sampling import sample_of
from sparsecheck.oracle.selected import attention_in_pieces, evaluate_attention
from sparsecheck.oracle.topk import evaluate_topk
from sparsecheck.oracle.truth import Piece, Truth, joined
from sparsecheck.spec.attention import Attention, GatedNsa, IndexedMla, Pooling
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Indexer, Merge, TopK
from sparsecheck.spec.threads import spare_threads


def evaluate(case: Case, threads: int | None = None, device: Device = HOST) -> Truth:
    """The operator's results, with gradients only if the case has a grad_out.

    They are the same, bit for bit, for any number of threads. By default only a sampled case
    takes several.
    """
    threads = threads or (spare_threads() if case.sample else 1)
    _keep_freed_memory()
    with one_blas_thread(), np.errstate(under="ignore"):
        match case.problem:
            case TopK():
                return evaluate_topk(case.problem)
            case Merge():
                return evaluate_merge(case.problem)
            case Indexer():
                return evaluate_indexer(case.problem)
            case Pooling():
                return evaluate_pooling(case.problem, case.rounding)
            case IndexedMla():
                return evaluate_dsa(case.problem, case.rounding, threads, given={})
            case GatedNsa():
                return evaluate_full_nsa(case.problem, case.rounding, threads)
        return evaluate_attention(
            case.attention, case.rounding, threads, sample=case.sample, device=device
        )


def evaluate_in_pieces(
    case: Case, threads: int | None = None, device: Device = HOST
) -> Iterator[Piece]:
    """As `evaluate`, in memory that does not grow with the results. They stay on the device."""
    if type(case.problem) is not Attention:
        return iter([Piece(None, evaluate(case, threads))])
    threads = threads or (spare_threads() if case.sample else 1)
    _keep_freed_memory()
    pieces = attention_in_pieces(
        case.problem, case.rounding, threads, sample=case.sample, device=device
    )
    return joined(pieces, device.elements_at_once)


def sampled_if_large(case: Case, max_pairs: float | None = None, device: Device = HOST) -> Case:
    sample = sample_of(case.problem, max_pairs or device.max_pairs)
    return replace(case, sample=sample) if sample else case


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block freed so far. With less, tiles fault in new pages."""
    np.empty(31 * 2**20, np.uint8)
