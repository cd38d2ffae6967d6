"""The truth as a kernel's conventions spell it."""

import math

import numpy as np

from sparsecheck.oracle import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.portable import namespace
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS
from sparsecheck.spec.tensors import OUTPUTS
from sparsecheck.spec.verdict import Result


def as_declared(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats]:
    """Values and deviations. `truth` and `result` have the same rows."""
    expected, sigma = truth.values[name], truth.sigmas[name]
    if name == "logits" and case.conventions.out_of_range == "any":
        return np.where(expected == -np.inf, result.tensors[name], expected), sigma
    if truth.ranking and (name == "indices" or not truth.on_stages):
        # An unbounded element has no error to report.
        is_free = np.isinf(sigma) & np.isfinite(result.tensors[name])
        return np.where(is_free, result.tensors[name], expected), sigma
    if name not in ("out", "lse"):
        return expected, sigma
    xp, empty = namespace(expected), truth.values["lse"] == -np.inf
    if name == "lse" and result.lse_dtype in HALF_TYPES:
        stored = PRECISIONS[result.lse_dtype]
        sigma = xp.hypot(sigma, stored.roundoff * xp.where(empty, 0.0, abs(expected)))
    if name == "lse" and case.conventions.lse_base == "2":
        expected, sigma = expected / math.log(2), sigma / math.log(2)
    declared = case.conventions.empty_out if name == "out" else case.conventions.empty_lse
    if (name, declared) != ("out", "0") and empty.any():
        expected = expected.copy()  # on the host, as all empty rows are
        expected[empty] = result.tensors[name][empty] if declared == "any" else float(declared)
    return expected, sigma


def largest_of(case: Case, name: str) -> float:
    return math.inf if OUTPUTS[name].is_float32 else case.problem.precision.largest
