"""The pass rule: every element within its own tolerance, and no share of them excused."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from sparsecheck.oracle import Truth, evaluate
from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.oracle.truth import SIGMAS
from sparsecheck.properties.coverage import triggers_of
from sparsecheck.properties.judge.closeness import ClosenessTally
from sparsecheck.properties.judge.errors import PIECE, errors_of
from sparsecheck.properties.judge.systematic import systematic_error
from sparsecheck.recipes.kernel import Launch
from sparsecheck.spec.arrays import Floats, Integers, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.precision import HALF_TYPES, PRECISIONS
from sparsecheck.spec.result_copy import read_result
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS
from sparsecheck.spec.verdict import Comparison, Result, SampleSize, Status, Verdict

_UNGATED = "logits", "indices", "top_scores"  # fp8 products are cut one way; the rest are exact
_BY_CONVENTION = "out", "lse", "logits"  # where these are exact, a kernel may declare any value


def judge(case: Case, launch: Launch, truth: Truth | None = None, launches: int = 1) -> Verdict:
    if isinstance(launch.outcome, Status):
        return Verdict(launch.outcome, launch.backend, launch.detail)
    truth = truth or evaluate(needed_for(case, launch.outcome.tensors))
    comparisons = compare(case, launch.outcome, truth)
    detail, deviating = describe_failures(comparisons), launch.outcome.deviating
    status = Status.FLAKY if deviating else Status.WRONG if detail else Status.PASS
    if deviating:
        rate = (
            f"{deviating} of {launches} launches ({deviating / launches:.0%}) differ from the rest"
        )
        advice = "all within tolerance: if it uses atomics, declare the convention repeats=budget"
        detail = f"{rate}\n{detail or advice}"
    traits = truth.most_keys, truth.logit_range, triggers_of(case, launches)
    verdict = Verdict(status, launch.backend, detail, comparisons, launches, deviating, *traits)
    return replace(verdict, sampled=_sample_size(case, comparisons))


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


def compare(case: Case, result: Result, truth: Truth | None = None) -> dict[str, Comparison]:
    """Each tensor of the result against the oracle. Several results can share one `truth`."""
    truth = truth or evaluate(needed_for(case, result.tensors))
    truth = truth.given(result.tensors)
    if case.sample and any(t.shape != truth.values[n].shape for n, t in result.tensors.items()):
        result = replace(read_result(case, result.tensors), lse_dtype=result.lse_dtype)
    names = [name for name in case.operator.results if name in result.tensors]
    with one_blas_thread(), np.errstate(over="ignore", under="ignore", invalid="ignore"):
        comparisons = {name: _compare_tensor(case, name, truth, result) for name in names}
        if not any(comparison.failed for comparison in comparisons.values()):
            for name in (n for n in names if OUTPUTS[n].columns and n not in _UNGATED):
                gate = systematic_error(name, result.tensors[name], truth, case.problem.precision)
                comparisons[name] = replace(
                    comparisons[name],
                    systematic=gate.failure,
                    systematic_share=gate.share,
                    gate=gate.least,
                )
    return comparisons


def describe_failures(comparisons: dict[str, Comparison]) -> str:
    return "\n".join(f"{name}: {c.describe(name)}" for name, c in comparisons.items() if c.is_wrong)


def disagreement(case: Case, truth: Truth, result: Result, others: dict[str, Floats]) -> str:
    """Where `others` lie further from the result than two right answers can."""
    for name, other in others.items():
        # Where a near-tie allows it, the two may have chosen differently.
        got, tolerance = result.tensors[name], SIGMAS * _as_declared(case, name, truth, result)[1]
        with np.errstate(invalid="ignore"):
            apart = ~((np.abs(got - other) <= 2 * tolerance) | (got == other))
        apart &= (tolerance > 0) | (name not in _BY_CONVENTION)
        apart &= np.abs(truth.values[name]) + tolerance < _largest(case, name)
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
    expected, sigma = _as_declared(case, name, truth.given(result.tensors), result)
    return expected, SIGMAS * sigma


def measure(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats, Floats]:
    """Each element's error as a share of its tolerance, its expected value, and that tolerance."""
    expected, tolerance = expectation(case, name, truth, result)
    truth = truth.given(result.tensors) if truth.on_stages else truth
    if name == "indices" and truth.ranking:
        return truth.ranking.shares(result.tensors[name].astype(np.int64)), expected, tolerance
    errors = errors_of(result.tensors[name], expected, tolerance, _largest(case, name))
    return errors.shares, expected, tolerance


def _as_declared(case: Case, name: str, truth: Truth, result: Result) -> tuple[Floats, Floats]:
    expected, sigma = truth.values[name], truth.sigmas[name]
    if name == "logits" and case.conventions.out_of_range == "any":
        return np.where(expected == -np.inf, result.tensors[name], expected), sigma
    if truth.ranking and (
        name == "indices" or not truth.on_stages
    ):  # an unbounded element has no error to report
        is_free = np.isinf(sigma) & np.isfinite(result.tensors[name])
        return np.where(is_free, result.tensors[name], expected), sigma
    if name not in ("out", "lse"):
        return expected, sigma
    empty = truth.values["lse"] == -np.inf
    if name == "lse" and result.lse_dtype in HALF_TYPES:
        stored = PRECISIONS[result.lse_dtype]
        sigma = np.hypot(sigma, stored.roundoff * np.where(empty, 0.0, np.abs(expected)))
    if name == "lse" and case.conventions.lse_base == "2":
        expected, sigma = expected / math.log(2), sigma / math.log(2)
    declared = case.conventions.empty_out if name == "out" else case.conventions.empty_lse
    if (name, declared) != ("out", "0") and empty.any():
        expected = expected.copy()
        expected[empty] = result.tensors[name][empty] if declared == "any" else float(declared)
    return expected, sigma


def _largest(case: Case, name: str) -> float:
    return math.inf if OUTPUTS[name].is_float32 else case.problem.precision.largest


def _compare_choice(case: Case, ranking: Ranking, indices: Integers) -> Comparison:
    shares = ranking.shares(indices)
    comparison = Comparison(float(shares.max(initial=0.0)), int((shares > 1).sum()), shares.size)
    if not comparison.failed:
        return comparison
    row, head, slot = first_index(shares == comparison.share)
    return replace(
        _located(comparison, case, "indices", row, head, slot),
        got=float(indices[row, head, slot]),
        invalid=ranking.why_invalid(indices, row, head, slot),
    )


def _compare_tensor(case: Case, name: str, truth: Truth, result: Result) -> Comparison:
    if name == "indices" and truth.ranking:
        return _compare_choice(case, truth.ranking, result.tensors[name].astype(np.int64))
    got = result.tensors[name].ravel()
    expected, sigma = (array.ravel() for array in _as_declared(case, name, truth, result))
    tally, share, worst, failed = ClosenessTally(case.problem.dtype), 0.0, 0, 0
    fails_zeros, largest = False, 0.0
    for start in range(0, len(got), PIECE):
        piece = slice(start, start + PIECE)
        errors = errors_of(got[piece], expected[piece], SIGMAS * sigma[piece], _largest(case, name))
        tally.add(errors)
        if not fails_zeros:
            size = np.abs(truth.values[name].ravel()[piece])
            fails_zeros = bool((size > SIGMAS * sigma[piece]).any())
            largest = np.fmax.reduce(size, initial=largest)
        most = float(errors.shares.max())
        if most > share:
            share, worst = most, start + int(errors.shares.argmax())
        if most > 1:
            failed += int(np.count_nonzero(errors.shares > 1))
    # Below the dtype's normal range, zero is the answer.
    unjudged = not fails_zeros and bool(largest > case.problem.precision.smallest)
    comparison = Comparison(share, failed, len(got), closeness=tally.closeness(), unjudged=unjudged)
    if truth.on_indices and OUTPUTS[name].rows != "blocks":  # a ragged block's mean is always free
        comparison = replace(comparison, undecided=int(np.isinf(sigma).sum()))
    if not failed and (stray := result.strays.get(name)):
        is_exact = stray.expected is not None
        return replace(
            _located(comparison, case, name, *stray.where),
            share=math.inf,
            failed=stray.elements,
            got=stray.got,
            expected=stray.expected or 0.0,
            budget=0.0 if is_exact else math.inf,
            outside_sample=True,
        )
    if not len(got):
        return comparison
    row, head, *channel = map(int, np.unravel_index(worst, truth.values[name].shape))
    if case.sample:
        token, kv_head = (int(each[row]) for each in case.sample.units(name))
        row, head = token, kv_head * truth.values[name].shape[1] + head
    return replace(
        _located(comparison, case, name, row, head, *channel),
        got=float(got[worst]),
        expected=float(expected[worst]),
        budget=SIGMAS * float(sigma[worst]),
    )


def _located(
    comparison: Comparison, case: Case, name: str, row: int, head: int, channel: int | None = None
) -> Comparison:
    starts = np.cumsum([0, *case.problem.rows_of(name)])
    sequence = int(np.searchsorted(starts, row, side="right")) - 1
    token = row - int(starts[sequence])
    return replace(comparison, sequence=sequence, token=token, head=head, channel=channel)
