"""The rules that kernel authors commonly test with, for comparison."""

from collections.abc import Callable

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.verdict import Status

Rule = Callable[[Floats, Floats, Floats], bool]  # (error, truth, eager's error) -> passes


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


RULES: dict[str, Rule] = {
    "allclose(1e-2)": lambda error, truth, eager: bool((error <= 1e-2 + 1e-2 * abs(truth)).all()),
    "twice eager": lambda error, truth, eager: bool(error.max() <= 2 * eager.max() + 1e-5),
    "RMS ratio 0.005": lambda error, truth, eager: _rms(error) <= 0.005 * (_rms(truth) + 1e-8),
}


def rules_that_catch(trial: Trial, tensors: dict[str, Floats] | None) -> set[str]:
    """A rule earns nothing on a tensor for which it would also fail a right kernel."""
    if trial.verdict.status in (Status.CRASH, Status.HANG):
        return set(RULES)
    if tensors is None:  # only a guard band saw it
        return set()
    case = build_case(trial.recipe)
    truth, right, eager = (
        evaluate(case).given(tensors).values,
        run_model(case),
        run_model(case, eager=True),
    )
    caught = set()
    for name in tensors.keys() - {"indices"}:  # no tolerance applies to them
        got = tensors[name]
        errors = [_error(result, truth[name]) for result in (got, right[name], eager[name])]
        finite = np.where(np.isfinite(truth[name]), truth[name], 0.0)
        for rule, passes in RULES.items():
            if (
                got.size
                and passes(errors[1], finite, errors[2])
                and not passes(errors[0], finite, errors[2])
            ):
                caught.add(rule)
    return caught


def _error(got: Floats, truth: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.where(got == truth, 0.0, np.abs(got - truth))
