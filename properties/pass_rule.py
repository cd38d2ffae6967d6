"""The pass rule: every element within its own budget, and no share of them excused."""

import math
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import Truth, evaluate
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import GRADIENTS, TENSORS, Case
from sparsecheck.spec.kernel import Launch
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.verdict import Comparison, Result, Status, Verdict

SIGMAS = 5.0  # an element's budget, in units of its expected rounding error


def judge(case: Case, launch: Launch, truth: Truth | None = None) -> Verdict:
    if isinstance(launch.outcome, Status):
        return Verdict(launch.outcome, launch.backend, launch.detail)
    comparisons = compare(case, launch.outcome, truth)
    failures = describe_failures(comparisons)
    return Verdict(Status.WRONG if failures else Status.PASS, launch.backend, failures, comparisons)


def compare(case: Case, result: Result, truth: Truth | None = None) -> dict[str, Comparison]:
    """Each tensor of the result against the oracle. Several results can share one `truth`."""
    has_gradients = any(name in result.tensors for name in GRADIENTS)
    truth = truth or evaluate(case if has_gradients else replace(case, grad_out=None))
    return {
        name: _compare(case, name, result.tensors[name], *_expect(case, name, truth, result))
        for name in TENSORS
        if name in result.tensors
    }


def describe_failures(comparisons: dict[str, Comparison]) -> str:
    return "\n".join(f"{name}: {c}" for name, c in comparisons.items() if c.failed)


def _expect(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats]:
    """Expected values and budgets, in the kernel's declared conventions."""
    expected, sigma = truth.values[name], truth.sigmas[name]
    empty = truth.values["lse"] == -np.inf
    if name == "lse" and result.lse_dtype in PRECISIONS:
        stored = PRECISIONS[result.lse_dtype]
        sigma = np.hypot(sigma, stored.roundoff * np.where(empty, 0.0, np.abs(expected)))
    if name == "lse" and case.conventions.lse_base == "2":
        expected, sigma = expected / math.log(2), sigma / math.log(2)
    if name in ("out", "lse") and empty.any():
        declared = case.conventions.empty_out if name == "out" else case.conventions.empty_lse
        expected = expected.copy()
        expected[empty] = result.tensors[name][empty] if declared == "any" else float(declared)
    return expected, SIGMAS * sigma


def _compare(case: Case, name: str, got: Floats, expected: Floats, budget: Floats) -> Comparison:
    if got.size == 0:
        return Comparison(share=0.0, failed=0, size=0)
    with np.errstate(all="ignore"):
        shares = got - expected
        np.divide(np.abs(shares, out=shares), budget, out=shares)
    undecided = ~np.isfinite(shares)  # a zero budget, or a non-finite value on either side
    if undecided.any():
        a, b = got[undecided], expected[undecided]
        agree = (a == b) | (np.isnan(a) & np.isnan(b))
        if name != "lse":
            # A right kernel overflows where the budget reaches past the dtype's range.
            beyond_range = np.abs(b) + budget[undecided] > case.precision.largest
            agree |= beyond_range & ((np.sign(a) == np.sign(b)) | (budget[undecided] > np.abs(b)))
        shares[undecided] = np.where(agree, 0.0, np.inf)

    worst = tuple(int(i) for i in np.unravel_index(shares.argmax(), shares.shape))
    starts = np.cumsum([0, *(case.k_lens if name in ("dk", "dv") else case.q_lens)])
    sequence = int(np.searchsorted(starts, worst[0], side="right")) - 1
    return Comparison(
        share=float(shares[worst]),
        failed=int(np.count_nonzero(shares > 1)),
        size=got.size,
        sequence=sequence,
        token=worst[0] - int(starts[sequence]),
        head=worst[1],
        channel=worst[2] if len(worst) > 2 else None,
        got=float(got[worst]),
        expected=float(expected[worst]),
        budget=float(budget[worst]),
    )
