"""A quantiser's floor is its own choice, as long as it costs no precision."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.verdict import Status
from support import KERNELS

RECIPE = fixed_recipe("dsa")


def tried(name):
    ref = KernelRef(f"{KERNELS / 'quantisers.py'}:{name}", "dsa", {"length": "1..100"})
    runner = DirectRunner(*load_kernel(ref), "cpu")
    return runner, run_trial(runner, RECIPE)


@pytest.mark.parametrize("name", ["low_floor", "one_for_zeros", "zero_for_zeros"])
def test_a_vector_of_zeros_may_have_any_scale(name):
    assert not build_case(RECIPE).problem.index_q.any(axis=2).all()
    assert tried(name)[1].verdict.status is Status.PASS


@pytest.mark.parametrize(
    ("name", "cause_id"),
    [
        ("no_floor", "scale-has-no-floor"),
        ("high_floor", "floor-after-division"),
        ("low_floor_without_abs", "largest-without-abs"),
    ],
)
def test_a_wrong_quantiser_gets_its_cause(name, cause_id):
    runner, trial = tried(name)
    assert trial.verdict.status is Status.WRONG
    assert [cause.id for cause in diagnose(runner, [trial]).causes] == [cause_id]


@pytest.mark.parametrize(
    ("largest", "fp8_scale", "right", "wrong"),
    [
        (0, "exact", [0, 1e-12, 1], [-1, np.inf, np.nan]),
        (448e-8, "exact", [1e-8, 1e-7, 1e-4 / 448], [0, 0.99e-8, 1.01e-4 / 448]),
        (448e-8, "power-of-two", [2**-26, 2**-24, 2**-22], [2**-27, 1e-7, 2**-21]),
        (448 * 0.3, "exact", [0.3], [0.299, 0.301]),
        (448 * 0.3, "power-of-two", [0.5], [0.25, 0.3, 1]),
    ],
)
def test_the_scales_that_a_vector_may_have(largest, fp8_scale, right, wrong):
    case = build_case(
        replace(RECIPE, dtype="float32", conventions=Conventions(fp8_scale=fp8_scale))
    )
    case = case.having(index_q=np.full_like(case.problem.index_q, largest))
    truth = evaluate(case)
    for scale in *right, *wrong:
        got = np.full(case.problem.index_q.shape[:2], scale, np.float32)
        expected = truth.given({"q_scales": got}).values["q_scales"]
        assert np.allclose(got, expected, rtol=1e-6, atol=0) == (scale in right), scale
