"""Partial results, weighted by their LSEs."""

import math

import numpy as np

from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.problem import Merge


def evaluate_merge(problem: Merge) -> Truth:
    is_live, precision = ~np.isinf(problem.partial_lse), problem.precision
    unit = math.log(2) if problem.in_base_2 else 1.0
    lses = np.where(is_live, unit * problem.partial_lse.astype(np.float64), -np.inf)
    outs = np.where(is_live[..., None], problem.partial_out.astype(np.float64), 0.0)
    if np.isnan(lses).any() or not np.isfinite(outs).all():
        raise InputError("a part that is not empty holds NaN or inf; expected finite values")
    lse, is_any = np.logaddexp.reduce(lses, axis=2), is_live.any(axis=2)
    level = np.where(is_any, lse, 0.0)
    terms = np.exp(lses - level[..., None])[..., None] * outs
    out = terms.sum(axis=2)

    # Each term may be rounded, and its weight made from a float32 LSE, in either base.
    of_lse = FLOAT32_ERROR * (1 + abs(level)) * is_any
    of_weights = precision.roundoff**2 + (of_lse[..., None] / 4) ** 2
    variance = of_weights * ((terms**2).sum(axis=2) + out**2)
    variance += precision.underflow**2 * is_live.sum(axis=2, keepdims=True)
    sigmas = {"out": np.sqrt(variance), "lse": of_lse}
    return Truth({"out": out, "lse": lse}, sigmas, most_keys=int(is_live.sum(2).max(initial=0)))
