"""The core's laws, on generated cases of every operator."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sparsecheck import Case
from sparsecheck.oracle import evaluate
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.properties.generate.sizes import Effort
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import recipes
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.recipes.stored_tensors import recipe_holding
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.lay_out import lay_out
from sparsecheck.spec.masks import Band, Blocks, Lines
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.styles import PLAIN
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
    specialisations = st.sampled_from(list(plan_specialisations(capabilities.forward, SMALL, 0)))
    gradients = st.booleans() if capabilities.backward else st.just(False)
    return st.tuples(specialisations, gradients).flatmap(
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
    paged = (name for name in ("k", "v", "k_scale", "v_scale") if np.ndim(arguments.get(name)) == 4)
    caches = {name: arguments[name][arguments["block_table"]] for name in paged}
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
    found = lay_out(again.laid_out(fill=case.layout.fill))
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


@st.composite
def mixed_masks(draw):
    """One sequence under masks that no operator has together, and how often each key counts."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    k_len, size = draw(st.integers(1, 40)), draw(st.sampled_from((1, 4, 16)))
    kind = draw(st.sampled_from(("all", "once", "twice", "lines")))
    q_len = k_len if kind == "lines" else draw(st.integers(1, 40))
    origin = draw(st.integers(0, 20)) if kind in ("once", "twice") else 0
    band = Band(draw(st.none() | st.integers(1, 20)), draw(st.none() | st.integers(0, 5)))
    keys, position = np.arange(k_len), np.arange(q_len)[:, None] + k_len - q_len
    times = np.ones((q_len, k_len)) * (keys > position - (band.behind or np.inf))
    times *= keys <= position + (np.inf if band.ahead is None else band.ahead)
    masks = [band]
    if kind == "lines":
        columns, diagonals = (random.permutation(k_len)[:3] for _ in range(2))
        masks.append(Lines(*(np.tile(x, (1, 2, 1)) for x in (columns, diagonals)), size, True))
        times *= np.isin(keys, columns) | np.isin(position - keys, diagonals)
    elif kind != "all":
        ids = random.integers(-1, 2 + (origin + k_len) // size, (q_len, 1, 4))
        masks.append(Blocks(ids, size, duplicates=kind))
        named = (ids[:, 0, :, None] == (origin + keys) // size).sum(axis=1)
        times *= named if kind == "twice" else named > 0
    q, k, v = (random.normal(size=(n, h, 8)) for n, h in ((q_len, 2), (k_len, 1), (k_len, 1)))
    sinks = random.normal(size=2) if draw(st.booleans()) else None
    sizes = {"q_lens": (q_len,), "k_lens": (k_len,), "origins": (origin,), "dtype": "float32"}
    return Attention(q=q, k=k, v=v, scale=0.3, masks=tuple(masks), sinks=sinks, **sizes), times


@settings(QUICKLY, max_examples=300)
@given(mixed_masks())
def test_masks_multiply_and_a_sink_joins_the_denominator(drawn):
    problem, times = drawn
    weights = times[:, None] * np.exp(0.3 * problem.q @ problem.k[:, 0].T)
    total = weights.sum(axis=2) + (0 if problem.sinks is None else np.exp(problem.sinks))
    values = evaluate_attention(problem, PLAIN, 1).values
    np.testing.assert_allclose(np.exp(values["lse"]), total)
    np.testing.assert_allclose(
        values["out"] * total[..., None], weights @ problem.v[:, 0], atol=1e-9
    )
