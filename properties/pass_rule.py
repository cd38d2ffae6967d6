"""The pass rule: every element within its own budget, and no share of them excused."""

import math
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import Truth, evaluate
from sparsecheck.properties.aggregate import systematic_error
from sparsecheck.properties.closeness import closeness
from sparsecheck.properties.coverage import triggers_of
from sparsecheck.spec.arrays import Floats, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.kernel import Launch
from sparsecheck.spec.operators import GRADIENTS
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS
from sparsecheck.spec.verdict import Comparison, Result, Status, Verdict

SIGMAS = 5.0  # an element's budget, in units of its expected rounding error


def judge(case: Case, launch: Launch, truth: Truth | None = None, launches: int = 1) -> Verdict:
    if isinstance(launch.outcome, Status):
        return Verdict(launch.outcome, launch.backend, launch.detail)
    truth = truth or _truth_for(case, launch.outcome)
    comparisons = compare(case, launch.outcome, truth)
    for name, comparison in comparisons.items():
        expected, budget = expectation(case, name, truth, launch.outcome)
        close = closeness(launch.outcome.tensors[name], expected, budget, case.dtype)
        comparisons[name] = replace(comparison, closeness=close)
    detail, deviating = describe_failures(comparisons), launch.outcome.deviating
    status = Status.FLAKY if deviating else Status.WRONG if detail else Status.PASS
    if deviating:
        rate = (
            f"{deviating} of {launches} launches ({deviating / launches:.0%}) differ from the rest"
        )
        advice = (
            "all within budget: if the kernel uses atomics, declare the convention repeats=budget"
        )
        detail = f"{rate}\n{detail or advice}"
    traits = truth.most_keys, truth.logit_range, triggers_of(case, launches)
    return Verdict(status, launch.backend, detail, comparisons, launches, deviating, *traits)


def _truth_for(case: Case, result: Result) -> Truth:
    has_gradients = any(name in result.tensors for name in GRADIENTS)
    return evaluate(case if has_gradients else replace(case, grad_out=None))


def compare(case: Case, result: Result, truth: Truth | None = None) -> dict[str, Comparison]:
    """Each tensor of the result against the oracle. Several results can share one `truth`."""
    truth = truth or _truth_for(case, result)
    comparisons = {
        name: _locate(case, name, result.tensors[name], *measure(case, name, truth, result))
        for name in case.operator.tensors
        if name in result.tensors
    }
    if not any(comparison.failed for comparison in comparisons.values()):
        for name in comparisons.keys() - {"lse"}:
            error = result.tensors[name] - truth.values[name]
            found = systematic_error(name, error, truth, case.precision)
            comparisons[name] = replace(comparisons[name], systematic=found)
    return comparisons


def describe_failures(comparisons: dict[str, Comparison]) -> str:
    return "\n".join(f"{name}: {c.describe(name)}" for name, c in comparisons.items() if c.is_wrong)


def disagreement(case: Case, truth: Truth, result: Result, others: dict[str, Floats]) -> str:
    """Where `others` lie further from the result than two right answers can."""
    for name, other in others.items():
        got, budget = result.tensors[name], expectation(case, name, truth, result)[1]
        with np.errstate(invalid="ignore"):
            apart = ~((np.abs(got - other) <= 2 * budget) | (got == other))
        apart &= (budget > 0) & (np.abs(truth.values[name]) + budget < case.precision.largest)
        if apart.any():
            where = tuple(first_index(apart))
            return (
                f"{name}{list(where)} is {got[where]:.6g} one way and {other[where]:.6g} the other"
            )
    return ""


def between_launches(case: Case, truth: Truth) -> dict[str, Floats]:
    """How far two right results may lie apart: each may use its whole budget."""
    if case.conventions.repeats == "bitwise" and case.copies == 1:
        return {}
    return {name: (2 * SIGMAS * sigma).astype(np.float32) for name, sigma in truth.sigmas.items()}


def expectation(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats]:
    """Expected values and budgets, in the kernel's declared conventions."""
    expected, sigma = truth.values[name], truth.sigmas[name]
    if name not in ("out", "lse"):
        return expected, SIGMAS * sigma
    empty = truth.values["lse"] == -np.inf
    if name == "lse" and result.lse_dtype in HALF_TYPES:
        stored = PRECISIONS[result.lse_dtype]
        sigma = np.hypot(sigma, stored.roundoff * np.where(empty, 0.0, np.abs(expected)))
    if name == "lse" and case.conventions.lse_base == "2":
        expected, sigma = expected / math.log(2), sigma / math.log(2)
    if empty.any():
        declared = case.conventions.empty_out if name == "out" else case.conventions.empty_lse
        expected = expected.copy()
        expected[empty] = result.tensors[name][empty] if declared == "any" else float(declared)
    return expected, SIGMAS * sigma


def measure(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats, Floats]:
    """Each element's error as a share of its budget, its expected value, and that budget."""
    got, (expected, budget) = result.tensors[name], expectation(case, name, truth, result)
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
    return shares, expected, budget


def _locate(
    case: Case, name: str, got: Floats, shares: Floats, expected: Floats, budget: Floats
) -> Comparison:
    if got.size == 0:
        return Comparison(share=0.0, failed=0, size=0)
    worst = tuple(int(i) for i in np.unravel_index(shares.argmax(), shares.shape))
    starts = np.cumsum([0, *case.rows_of(name)])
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
