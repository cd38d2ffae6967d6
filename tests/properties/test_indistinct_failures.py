"""A failure that is all NaN, barely wrong or seen only in the backward can still be proven."""

from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.grading import graded
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF
from sparsecheck.properties.mutants.scoring import fixed_recipe
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import PRECISIONS
from support.diagnosis import RECIPE, TINY, changed, diagnosed

ONE_QUERY = replace(fixed_recipe("mla-decode"), group=2, q_lens=(1,), k_lens=(5,))


def ids_of(fault, recipe):
    return [cause.id for cause in diagnosed(fault, recipe).causes]


def test_nan_in_every_row_is_matched_by_the_size_of_logit_at_which_it_sets_in():
    from_zero = changed("largest", lambda largest, at: largest.clip(0))
    assert ids_of(from_zero, replace(ONE_QUERY, values="negative")) == ["maximum-starts-at-zero"]


def test_nan_under_logits_of_both_signs_is_not_blamed_on_a_finite_floor():
    def overflowing(out, at):
        is_large = abs(at.unmasked / at.scale).max(axis=2, keepdims=True) > 5.5e4
        return np.where(is_large, np.nan, out)

    ids = ids_of(changed("out", overflowing), replace(ONE_QUERY, values="bottomless"))
    assert "maximum-starts-finite" not in ids


def test_a_rounding_is_matched_although_its_errors_are_always_faint():
    rounded = changed("k_scale", lambda k_scale, problem: PRECISIONS["bfloat16"].round(k_scale))
    recipe = replace(fixed_recipe("indexer"), q_lens=(40,), k_lens=(40,))
    assert ids_of(rounded, recipe) == ["k-scale-distorted"]


def test_a_wrong_lse_is_matched_where_only_the_backward_reads_it():
    def with_log2(lse, at):
        largest = at.logits.max(axis=2, keepdims=True)
        return largest + (lse - largest) / np.log(2)

    (cause,) = diagnosed(changed("stored_lse", with_log2), RECIPE).causes
    assert (cause.id, cause.in_backward) == ("lse-sum-in-base-two", True)


def test_a_sum_that_starts_at_one_is_told_from_one_that_also_misses_its_rescaling():
    def never_cleared(total, at):
        terms = np.exp(at.logits - at.running_maxima().so_far)
        return 1 + np.nansum(terms, axis=2, keepdims=True)

    assert ids_of(changed("total", never_cleared), TINY) == ["total-not-rescaled"]
    assert ids_of(changed("total", lambda total, at: total + 1), TINY) == ["total-starts-at-one"]


@pytest.mark.parametrize("op", [op for op, operator in OPERATORS.items() if operator.attends])
def test_a_graded_case_has_the_truth_of_its_recipe_with_the_other_q(op):
    for recipe in draw_recipes(CAPABILITIES_OF[op], {}, EFFORT["cpu"], 12, random_seed=0):
        held = graded(recipe, lambda chance: -np.ones_like(chance))
        plain = build_case(recipe.stored(dead_memory="plain"))
        expected, got = (
            evaluate(case.forward_only()).values
            for case in (plain.having(q=-plain.problem.q), build_case(held))
        )
        assert not CAPABILITIES_OF[op].violations(held)
        for name in expected:
            np.testing.assert_allclose(got[name], expected[name], rtol=1e-9, atol=1e-9)
