"""Flash attention. The gradient of a sink is a sum over all of its head's rows."""

from dataclasses import replace

import numpy as np

from sparsecheck.oracle.rounding import DRIFT_WEIGHT, accumulation_growth
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.case import Case


def evaluate_dense(case: Case, threads: int) -> Truth:
    truth = evaluate_attention(case, threads)
    if "dsinks" not in truth.values:
        return truth
    terms, deviations, precision = truth.values["dsinks"], truth.sigmas["dsinks"], case.precision
    total = terms.sum(axis=0, keepdims=True)
    variance = (deviations**2).sum(axis=0) + (precision.roundoff * total) ** 2
    variance += (DRIFT_WEIGHT * np.copysign(deviations, terms).sum(axis=0)) ** 2
    sigma = np.sqrt(variance * accumulation_growth(len(terms), precision))
    return replace(
        truth, values=truth.values | {"dsinks": total}, sigmas=truth.sigmas | {"dsinks": sigma}
    )


TRUTHS = {"dense": evaluate_dense}
