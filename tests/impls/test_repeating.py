"""Only a GPU's plan repeats launches and copies cases, so here the CPU does, for every operator."""

from dataclasses import replace

import pytest

from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.builtin import load_builtin
from sparsecheck.properties.generate.large import large_recipes
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import bytes_to_judge
from sparsecheck.recipes.catalogue import OUR_DOMAINS
from sparsecheck.spec.verdict import Status
from support import CAPABILITIES_BY_OP, generated


def assert_passes(op, recipe, launches):
    runner = DirectRunner(load_builtin("torch", op), CAPABILITIES_BY_OP[op], "cpu")
    verdict = run_trial(runner, recipe, launches).verdict
    assert verdict.status is Status.PASS, f"{verdict.detail} on {recipe}"


@pytest.mark.parametrize("op", OUR_DOMAINS)
def test_every_kind_of_result_can_be_compared_between_launches(op):
    recipes = generated(CAPABILITIES_BY_OP[op], 12 if op == "attention" else 2)
    recipes.sort(key=bytes_to_judge, reverse=True)
    kinds = ("append", "fp8", "sinks", "bias")
    smallest = {(bool(r.grad_values), *(bool(r.option(k)) for k in kinds)): r for r in recipes}
    for recipe in smallest.values():
        assert_passes(op, recipe, launches=3)


@pytest.mark.parametrize("op", sorted(OUR_DOMAINS.keys() - {"indexer", "topk", "dsa"}))
def test_and_between_copies(op):
    many_heads = next(large_recipes(CAPABILITIES_BY_OP[op]))
    assert_passes(op, replace(many_heads, copies=3), launches=1)
