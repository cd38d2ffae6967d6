"""Attention over the selected keys of a whole case, one KV head of one sequence at a time."""

import numpy as np

from sparsecheck.oracle.head import Head, Part
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import TENSORS

_UNRELATED = 4.0  # the multiplicity that chance can reach


def evaluate_attention(case: Case, threads: int) -> Truth:
    """out and lse, and dq, dk and dv if the case has a grad_out."""
    names = TENSORS if case.grad_out is not None else TENSORS[:2]
    values: dict[str, Floats] = {name: np.zeros(case.shape_of(name)) for name in names}
    sigmas: dict[str, Floats] = {name: np.zeros(case.shape_of(name)) for name in names}
    values["lse"][:] = -np.inf
    slope = np.zeros(case.shape_of("out"))
    multiplicity, most_keys, logit_range = 1.0, 0, 0.0
    for span in case.sequences():
        for kv_head in range(case.kv_heads):
            rows = span.queries, slice(kv_head * case.group, (kv_head + 1) * case.group)
            places = {n: (span.keys, kv_head) if n in ("dk", "dv") else rows for n in names}
            head = Head(case, span, kv_head)
            head.fill(
                {n: Part(values[n][at], sigmas[n][at]) for n, at in places.items()},
                slope[rows],
                threads,
            )
            multiplicity = max(multiplicity, head.multiplicity)
            most_keys, logit_range = (
                max(most_keys, head.most_keys),
                max(logit_range, head.logit_range),
            )
    return Truth(values, sigmas, slope, multiplicity < _UNRELATED, most_keys, logit_range)
