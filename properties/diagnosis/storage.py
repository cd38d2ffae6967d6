"""Causes that no model reproduces, since they depend on what lies where in memory."""

from dataclasses import replace

from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.trial import Trial, run_trial
from sparsecheck.spec.kernel import Runner
from sparsecheck.spec.verdict import Status

STRIDES = "strides are ignored or misread"


def causes_in_storage(runner: Runner, trial: Trial) -> tuple[str, ...]:
    """Store the same problem more plainly, and see whether it then passes."""
    recipe, encoding = trial.recipe, trial.recipe.encoding
    if trial.verdict.status is not Status.WRONG or trial.result is None:
        return ()
    plainer = {STRIDES: replace(encoding, strided=False)}
    if encoding.dead_memory == "nan":
        plainer[FAULTS["loads-dead-memory"].cause] = replace(encoding, dead_memory="junk")
    return tuple(
        cause
        for cause, other in plainer.items()
        if other != encoding
        and run_trial(runner, replace(recipe, encoding=other)).verdict.status is Status.PASS
    )
