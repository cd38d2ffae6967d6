"""No refactor changes what a stored recipe comes to."""

import pytest

from sparsecheck.spec.operators import OPERATORS
from support.pinned import arguments_of, lines, recipe_of, truth_of

LINES = lines()
NEGLIGIBLE = 1e-9  # a tensor whose norm is below this is float64's own noise


def of(op):
    chosen = [line for line in LINES if line["op"] == op]
    assert len(chosen) >= 15
    return chosen


@pytest.mark.parametrize("op", OPERATORS)
def test_a_kernel_gets_the_pinned_arguments(op):
    for line in of(op):
        assert arguments_of(recipe_of(line)) == line["arguments"], line["recipe"]


@pytest.mark.parametrize("op", OPERATORS)
def test_the_truth_its_tolerances_and_the_verdicts_are_the_pinned_ones(op):
    for line in of(op):
        found = truth_of(recipe_of(line))
        assert (found["rounded"], found["off"]) == (line["rounded"], line["off"]), line["recipe"]
        for kind, tolerance in (("values", 1e-6), ("sigmas", 1e-3)):  # σ is worked out in float32
            assert found[kind].keys() == line[kind].keys()
            for name, (unbounded, norm, along) in line[kind].items():
                expected = [unbounded, pytest.approx(norm, rel=tolerance, abs=NEGLIGIBLE)]
                assert found[kind][name][:2] == expected, (kind, name, line["recipe"])
                if norm > 1e6 * NEGLIGIBLE:
                    assert found[kind][name][2] == pytest.approx(along, abs=5 * tolerance)
