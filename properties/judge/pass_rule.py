"""The pass rule: every element within its own tolerance, and no share of them excused."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import Truth
from sparsecheck.oracle.evaluate import evaluate_in_pieces
from sparsecheck.oracle.truth import SIGMAS, Piece
from sparsecheck.properties.coverage import triggers_of
from sparsecheck.properties.judge.declared import as_declared, largest_of
from sparsecheck.properties.judge.errors import errors_of
from sparsecheck.properties.judge.tally import Tally
from sparsecheck.recipes.kernel import Launch
from sparsecheck.spec.arrays import Floats, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.result_copy import read_result
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS
from sparsecheck.spec.verdict import Comparison, Result, SampleSize, Status, Verdict

Known = Truth | Iterable[Piece] | None  # by default it is worked out in numpy
_BY_CONVENTION = "out", "lse", "logits"  # where these are exact, a kernel may declare any value


def judge(case: Case, launch: Launch, truth: Known = None, launches: int = 1) -> Verdict:
    if isinstance(launch.outcome, Status):
        return Verdict(launch.outcome, launch.backend, launch.detail)
    tally = _tallied(case, launch.outcome, truth)
    comparisons = tally.comparisons
    detail, deviating = describe_failures(comparisons), launch.outcome.deviating
    status = Status.FLAKY if deviating else Status.WRONG if detail else Status.PASS
    if deviating:
        rate = (
            f"{deviating} of {launches} launches ({deviating / launches:.0%}) differ from the rest"
        )
        advice = "all within tolerance: if it uses atomics, declare the convention repeats=budget"
        detail = f"{rate}\n{detail or advice}"
    traits = tally.most_keys, tally.logit_range, triggers_of(case, launches)
    verdict = Verdict(status, launch.backend, detail, comparisons, launches, deviating, *traits)
    return replace(verdict, sampled=_sample_size(case, comparisons), is_large=bool(case.sample))


def _sample_size(case: Case, judged: Collection[str]) -> SampleSize | None:
    if case.sample is None:
        return None
    queries, keys = case.sample.queries, case.sample.keys
    rows = case.problem.group * int(queries.sum()), case.problem.group * queries.size
    has_keys = any(OUTPUTS[name].rows == "keys" for name in judged)
    return SampleSize(*rows, int(keys.sum()), keys.size) if has_keys else SampleSize(*rows)


def needed_for(case: Case, tensors: Collection[str]) -> Case:
    """Without its grad_out, unless a gradient is among the tensors."""
    return case if any(name in tensors for name in GRADIENTS) else case.forward_only()


def compare(case: Case, result: Result, truth: Known = None) -> dict[str, Comparison]:
    """Each tensor of the result against the oracle. Several results can share one `truth`."""
    return _tallied(case, result, truth).comparisons


def _tallied(case: Case, result: Result, truth: Known) -> Tally:
    if truth is None:
        truth = evaluate_in_pieces(needed_for(case, result.tensors))
    pieces = [Piece(None, truth)] if isinstance(truth, Truth) else truth
    return Tally(case, cut_to_sample(case, result), pieces)


def cut_to_sample(case: Case, result: Result) -> Result:
    """As it is, if the case has no sample or the result is that already."""
    shape_of = case.problem.shape_of
    if case.sample and any(t.shape != shape_of(n, case.sample) for n, t in result.tensors.items()):
        return replace(read_result(case, result.tensors), lse_dtype=result.lse_dtype)
    return result


def describe_failures(comparisons: dict[str, Comparison]) -> str:
    return "\n".join(f"{name}: {c.describe(name)}" for name, c in comparisons.items() if c.is_wrong)


def disagreement(case: Case, truth: Truth, result: Result, others: dict[str, Floats]) -> str:
    """Where `others` lie further from the result than two right answers can."""
    for name, other in others.items():
        # Where a near-tie allows it, the two may have chosen differently.
        got, tolerance = result.tensors[name], SIGMAS * as_declared(case, name, truth, result)[1]
        with np.errstate(invalid="ignore"):
            apart = ~((np.abs(got - other) <= 2 * tolerance) | (got == other))
        apart &= (tolerance > 0) | (name not in _BY_CONVENTION)
        apart &= np.abs(truth.values[name]) + tolerance < largest_of(case, name)
        if apart.any():
            where = tuple(first_index(apart))
            return (
                f"{name}{list(where)} is {got[where]:.6g} one way and {other[where]:.6g} the other"
            )
    return ""


def between_launches(case: Case, truth: Truth) -> dict[str, Floats]:
    """How far two right results may lie apart: each may use its whole tolerance."""
    if case.conventions.repeats == "bitwise" and case.layout.copies == 1:
        return {}
    return {name: (2 * SIGMAS * sigma).astype(np.float32) for name, sigma in truth.sigmas.items()}


def expectation(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats]:
    """Expected values and tolerances, in the kernel's declared conventions."""
    expected, sigma = as_declared(case, name, truth.given(result.tensors), result)
    return expected, SIGMAS * sigma


def measure(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats, Floats]:
    """Each element's error as a share of its tolerance, its expected value, and that tolerance."""
    expected, tolerance = expectation(case, name, truth, result)
    truth = truth.given(result.tensors) if truth.on_stages else truth
    if name == "indices" and truth.ranking:
        return truth.ranking.shares(result.tensors[name].astype(np.int64)), expected, tolerance
    errors = errors_of(result.tensors[name], expected, tolerance, largest_of(case, name))
    return errors.shares, expected, tolerance
