"""Every seeded fault is caught by generation. `sparsecheck mutants` gives the full score."""

import ast
import functools
import itertools

import pytest

from sparsecheck.oracle import evaluate
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.faults.registry import traits_of
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.mutants.catalogue import CAPABILITIES_OF, MUTANTS
from sparsecheck.properties.mutants.patched import patched_sources
from sparsecheck.properties.mutants.patches import PATCHES
from sparsecheck.properties.mutants.scoring import score
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import OUR_MODS
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.spec.verdict import Result
from support import python
from support.tally import is_installed


@pytest.mark.parametrize("op", CAPABILITIES_OF)
def test_generated_cases_catch_every_fault_of_the_model_and_pass_the_model_itself(op):
    specialisation = {"head_dim": 24} if varies(op, "head_dim") else {}
    capabilities = CAPABILITIES_OF[op].override(OUR_MODS if op == "attention" else {}, {})
    recipes = draw_recipes(capabilities, specialisation, EFFORT["cpu"], 400, random_seed=0)
    recipes.sort(key=lambda r: sum(r.q_lens) * max(r.k_lens) * r.group * r.kv_heads)

    @functools.cache
    def case_and_truth(recipe):
        case = build_case(recipe)
        return case, evaluate(case)

    def fails(fault, recipe):
        case, truth = case_and_truth(recipe)
        return any(
            c.is_wrong for c in compare(case, Result(run_model(case, fault)), truth).values()
        )

    @functools.cache
    def traits(recipe):
        return traits_of(build_case(recipe))

    def can_show(name, recipe):
        """Saves time only: the rarest triggers come with the largest cases."""
        if op == "attention":
            return traits(recipe).issuperset(FAULTS[name].needs)
        needs = {"eight-slots-only": recipe.picks > 8 < recipe.blocks_spanned}
        return (needs | {"first-heads-repeat": recipe.group > 16}).get(name, True)

    missed = [
        name
        for name, fault in FAULTS.items()
        if op in (["nsa"] if fault.is_common else fault.ops)
        and not any(can_show(name, recipe) and fails(fault, recipe) for recipe in recipes)
    ]
    assert missed == []
    assert not any(fails(None, recipe) for recipe in itertools.islice(recipes, 100))


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_a_patch_still_applies_to_the_kernel(patch):
    source = patched_sources(patch)[patch.file]
    assert patch.new in source
    assert ast.parse(source).body


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
def test_a_fault_inside_a_real_kernel_is_caught_and_named(sandbox):
    (mutant,) = (mutant for mutant in MUTANTS if mutant.name == "triton-lse-mixes-bases")
    result = score(mutant, sandbox.runner(mutant.ref), budget=60, seed=0)
    assert (result.symptom, result.has_right_cause) == ("wrong lse", True)


def test_the_command_scores_us_beside_the_common_rules():
    run = python("-m", "sparsecheck", "mutants", "ignores-counts", "scales-q")
    assert run.returncode == 0, run.stderr
    rows = {" ".join(line.split()) for line in run.stdout.splitlines()}
    assert {"sparsecheck 1 2", "allclose(1e-2) 0 1", "twice eager 0 1"} <= rows
