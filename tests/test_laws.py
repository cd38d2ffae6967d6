"""The core's laws, on generated cases of every operator."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sparsecheck import Case
from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.signatures import plan_signatures
from sparsecheck.properties.generate.sizes import Effort
from sparsecheck.properties.generate.strategies import recipes
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.recipes.stored_tensors import recipe_holding
from sparsecheck.spec.lay_out import lay_out
from sparsecheck.spec.operators import OPERATORS
from support import CAPABILITIES_BY_OP

SMALL = Effort(rows=512, lists=200)
QUICKLY = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking a recipe takes minutes
    suppress_health_check=list(HealthCheck),
)
# The keys that only say where numbers lie. A left-padded cache moves the edges of its blocks.
STORAGE = "pad", "order", "holes", "dead_memory", "strided", "blocks_as", "splits", "page_order"


def recipes_of(op):
    capabilities = CAPABILITIES_BY_OP[op]
    signatures = st.sampled_from(list(plan_signatures(capabilities.forward, SMALL, 0)))
    gradients = st.booleans() if capabilities.backward else st.just(False)
    return st.tuples(signatures, gradients).flatmap(
        lambda pair: recipes(capabilities, pair[0], SMALL, gradients=pair[1])
    )


def assert_same_answer(case, other):
    truth, again = evaluate(case), evaluate(other)
    assert truth.values.keys() == again.values.keys()
    for name, values in truth.values.items():
        largest = np.abs(values[np.isfinite(values)]).max(initial=1.0)
        np.testing.assert_allclose(again.values[name], values, rtol=1e-9, atol=1e-7 * largest)


def as_a_kernel_reads(arguments):
    """Pages may be numbered anew."""
    if "block_table" not in arguments:
        return arguments
    caches = {
        name: arguments[name][arguments["block_table"]] for name in {"k", "v"} & set(arguments)
    }
    return arguments | caches | {"block_table": arguments["block_table"].shape}


@pytest.mark.parametrize("op", OPERATORS)
@QUICKLY
@given(data=st.data())
def test_case_of_and_lay_out_are_inverses(op, data):
    case = build_case(data.draw(recipes_of(op)))
    arguments = lay_out(case)
    again = Case.of(op, conventions=case.conventions, **arguments)
    assert_same_answer(case, again)
    # Dead memory is not copied.
    found = lay_out(replace(again, past_end=case.past_end))
    np.testing.assert_equal(as_a_kernel_reads(found), as_a_kernel_reads(arguments))
    np.testing.assert_equal(lay_out(build_case(recipe_holding(again))), lay_out(again))


@pytest.mark.parametrize("op", OPERATORS)
@QUICKLY
@given(data=st.data())
def test_a_layout_changes_no_answer(op, data):
    recipe = other = data.draw(recipes_of(op))
    domain = CAPABILITIES_BY_OP[op].forward
    for key in STORAGE:
        if varies(op, key):
            other = other.having(key, data.draw(st.sampled_from(domain[key]), key))
    if varies(op, "layout"):
        other = other.stored(layout="packed")
    if recipe.cache and recipe.cache.kind != "left":
        other = other.stored(cache=data.draw(st.sampled_from(("right", "paged"))), slack=True)
    as_given = Case.of(op, conventions=other.conventions, **lay_out(build_case(other)))
    assert_same_answer(build_case(recipe), as_given)
