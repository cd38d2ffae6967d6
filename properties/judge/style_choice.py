"""Judge a result under one style, and under another only where the result speaks for that."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.devices import HOST, Device
from sparsecheck.oracle.evaluate import evaluate_in_pieces
from sparsecheck.properties.judge.pass_rule import judge, needed_for
from sparsecheck.properties.judge.style_fit import Fit, fit_style, styles_of
from sparsecheck.recipes.kernel import Launch
from sparsecheck.spec.case import Case
from sparsecheck.spec.styles import ANY, Rounding
from sparsecheck.spec.verdict import Result, Status, Verdict


def judge_in_one_style(
    case: Case,
    result: Result,
    under: Callable[[Rounding], Verdict],
    fit: Fit,
    measure_again: Callable[[], Fit] | None = None,
) -> tuple[Rounding, Verdict]:
    """A case may take a path of its own, on which the style is then measured again."""
    rounding, verdict = fit.nearest, under(fit.nearest)
    is_near = np.isfinite([comparison.share for comparison in verdict.comparisons.values()]).all()
    is_in_doubt = verdict.status is Status.WRONG and is_near
    if is_in_doubt and _may_be_another(case, result, rounding, under):
        fit = measure_again() if measure_again else fit
        if fit.is_told and rounding not in fit.possible:
            rounding, verdict = fit.nearest, under(fit.nearest)
        for other in fit.possible if verdict.status is Status.WRONG else ():
            if other != rounding and (again := under(other)).status is Status.PASS:
                rounding, verdict = other, again
                break
    return rounding, replace(verdict, rounding=str(rounding) if fit.is_told else "")


def judge_by_its_own_style(
    case: Case, launch: Launch, threads: int, device: Device = HOST
) -> Verdict:
    """For a kernel that cannot be probed."""
    return judge_in_pieces(case, launch, threads, device)[1]


def judge_in_pieces(
    case: Case, launch: Launch, threads: int, device: Device
) -> tuple[Rounding, Verdict]:
    """In the result's own style, and without ever holding the whole truth."""
    result = launch.outcome
    assert isinstance(result, Result)

    def under(rounding: Rounding) -> Verdict:
        needed = needed_for(replace(case, rounding=rounding), result.tensors)
        return judge(case, launch, evaluate_in_pieces(needed, threads, device))

    return judge_in_one_style(case, result, under, fit_style(case, result.tensors))


def _may_be_another(
    case: Case, result: Result, used: Rounding, under: Callable[[Rounding], Verdict]
) -> bool:
    """This spares a plain fault the cost of trying every style."""
    if len(styles_of(case)) == 1:
        return False
    if case.operator.attends:
        possible = fit_style(case, result.tensors).possible
        if used not in possible or len(possible) == 1:
            return bool(possible) and used not in possible
    return not any(comparison.failed for comparison in under(Rounding(ANY)).comparisons.values())
