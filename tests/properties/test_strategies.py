import itertools

import numpy as np
import pytest

from sparsecheck import Conventions, Domain, InputError, adapter
from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.sizes import EFFORT, Effort
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import OUR_DOMAIN
from sparsecheck.recipes.domain import compile_key, violations
from sparsecheck.recipes.kernel import Capabilities
from support import OUR_CAPABILITIES, generated

SMALL = Effort(rows=512, lists=256)
DOMAINS = {
    "default": Domain(),
    "ours": OUR_DOMAIN,
    "decode": Domain(queries="one", ragged=False, layout="packed", static="dtype"),
    "one point": Domain(length=100, group=32, kv_heads=4, block_size=128, sequences=3, width=1),
    "fixed shapes": Domain(layout="batched,packed", queries="same,fewer", static="length,scale"),
    "gaps": Domain(length="64,200..210", ragged=False, value_dim="same", empty_sequences=False),
    "only more": Domain(queries="more", layout="packed", causal=False, static=()),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_recipes_lie_inside_the_domain_and_share_their_specialisation_s_compile(name):
    domain = DOMAINS[name]
    capabilities = Capabilities(domain, domain, Conventions(duplicates="once"))
    for specialisation in plan_specialisations(domain, EFFORT["cpu"], seed=1)[:8]:
        recipes = draw_recipes(capabilities, specialisation, EFFORT["cpu"], count=15, random_seed=2)
        assert [violations(domain, recipe) for recipe in recipes] == [[]] * len(recipes)
        assert len({compile_key(domain, recipe) for recipe in recipes}) == 1


def test_gradients_are_asked_for_only_inside_the_backward_s_domain():
    forward = Domain(queries="same,one", static="width")
    capabilities = adapter(forward, backward=Domain(queries="same", width="1,2,4"))(
        lambda case: 0
    ).capabilities
    recipes = generated(capabilities, each=20)
    assert not any(violations(capabilities.backward, r) for r in recipes if r.grad_values)
    assert any(r.grad_values for r in recipes)
    assert any(violations(capabilities.backward, r) == ["queries"] for r in recipes)


def test_a_seed_decides_the_recipes():
    first, again, other = (
        draw_recipes(OUR_CAPABILITIES, {}, SMALL, 10, seed) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_rows_are_empty_only_where_the_domain_allows_and_results_fit_the_dtype():
    domain = Domain(layout="batched,packed", counts="none,tensor,int", head_dim=16, static="dtype")
    for recipe in generated(Capabilities(domain, domain), each=40, effort=SMALL):
        case = build_case(recipe)
        values = evaluate(case).values
        assert np.isfinite(values.pop("lse")).all()
        assert all(abs(tensor).max() < case.problem.precision.largest for tensor in values.values())


def test_a_plan_is_small_and_covers_every_pair():
    choices = {"dtype": ("float16", "bfloat16"), "block_size": (16, 32, 64), "kv_heads": (1, 2, 3)}
    plan = plan_specialisations(Domain(**choices, static=tuple(choices)), EFFORT["cuda"], seed=0)
    for a, b in itertools.combinations(choices, 2):
        assert {(s[a], s[b]) for s in plan} == set(itertools.product(choices[a], choices[b]))
    assert len(plan) <= 11


def test_a_domain_with_no_possible_length_is_named():
    with pytest.raises(InputError, match="expected a multiple of a block size"):
        plan_specialisations(Domain(length=100, ragged=False), SMALL, seed=0)
