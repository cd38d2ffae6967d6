"""Run generated cases on kernels, fail on the first bad verdict, and record what ran."""

import importlib.util
import math

import pytest

from sparsecheck.files.known_failures import KnownFailure
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.diagnosis import investigate
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.generate.sizes import EFFORT, INTERPRETED_EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.trial import cross_check
from sparsecheck.spec.profiles import PROFILES
from sparsecheck.spec.verdict import Status

SUITE_EFFORT = {**EFFORT, "cpu": INTERPRETED_EFFORT}


def is_installed(package):
    return importlib.util.find_spec(package) is not None


def name_of(specialisation):
    return "-".join(f"{key}={value}" for key, value in specialisation.items())


class CrossCheck:
    def __init__(self, run):
        self._run = run

    def scaled(self, cases, device):
        """`cases` is the count in the ci profile."""
        return math.ceil(cases * self._run.profile.cases[device] / PROFILES["ci"].cases[device])

    def __call__(self, runners, specialisation, count, batch=0, is_known=None):
        """`is_known` tells a fault that the kernel has, and that docs/audit.md lists."""
        capabilities, effort = runners[0].capabilities, SUITE_EFFORT[runners[0].device]
        seed = 1000 * self._run.seed + batch
        recipes = draw_recipes(capabilities, specialisation, effort, count + 5, seed)[1 : count + 1]
        assert len(recipes) == count
        for recipe in recipes:
            for runner, trial in zip(runners, cross_check(runners, recipe), strict=True):
                self.require_right(runner, trial, is_known)
                judged = trial.verdict.comparisons
                assert ("dq" in judged) == (recipe.grad_values is not None)
                assert ("dsinks" in judged) == bool(recipe.grad_values and recipe.option("sinks"))

    def require_right(self, runner, trial, is_known=None):
        folder = self._run.folder
        folder.record(runner.ref, trial)
        if is_known and is_known(trial):
            known = KnownFailure(runner.ref.label, trial.symptom, reason="a listed finding")
            finding = Finding(trial, folder.save_case(runner.ref, trial), expected=known)
            folder.record_finding(runner.ref, finding)
        elif trial.verdict.status is not Status.PASS:
            self._fail(runner, trial)

    def _fail(self, runner, found):
        trial, diagnosis = investigate(runner, found, seconds=10)
        path = self._run.folder.save_case(runner.ref, trial)
        self._run.folder.record_finding(runner.ref, Finding(trial, path, diagnosis), found)
        pytest.fail(
            f"{runner.ref.label}: {trial.symptom} on {describe_recipe(trial.recipe)}\n"
            f"{trial.verdict.detail}\nsparsecheck replay {path}",
            pytrace=False,
        )
