import pytest

from sparsecheck import Conventions, Domain, InputError
from sparsecheck.recipes.domain import compile_key, violations
from sparsecheck.recipes.key import format_options
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.operators import OPERATORS


@pytest.mark.parametrize(
    ("key", "given", "options"),
    [
        ("group", 16, (16,)),
        ("group", " 32, 16 ", (16, 32)),
        ("group", range(1, 4), (1, 2, 3)),
        ("head_dim", "16..48:16,128", (16, 32, 48, 128)),
        ("value_dim", (64, "Same"), ("same", 64)),
        ("dtype", "BF16,half", ("float16", "bfloat16")),
        ("causal", "False", (False,)),
        ("pad", -1, ("-1",)),
        ("static", "", ()),
    ],
)
def test_values_can_be_written_as_python_or_as_text(key, given, options):
    assert Domain(**{key: given})[key] == options


@pytest.mark.parametrize("key", KEYS)
def test_what_is_printed_reads_back(key):
    default = KEYS[key].default
    op = next(op for op in OPERATORS if varies(op, key))
    assert Domain(op=op, **{key: format_options(default)})[key] == default


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"headdim": 64}, "domain key is 'headdim'.*did you mean head_dim"),
        ({"counts": "tensors"}, "counts is 'tensors'.*did you mean tensor"),
        ({"group": 0}, "group is 0; expected a size from 1"),
        ({"group": "8..4"}, "group is '8..4'; expected a size"),
        ({"group": ()}, "expected at least one value"),
        ({"holes": "maybe"}, "holes is 'maybe'; expected true or false"),
    ],
)
def test_a_malformed_domain_is_named(choices, message):
    with pytest.raises(InputError, match=message):
        Domain(**choices)


def test_a_malformed_convention_is_named():
    assert Conventions(lse_base=2, empty_lse=float("inf")).empty_lse == "inf"
    with pytest.raises(InputError, match="lse_base is '10'; expected one of e, 2"):
        Conventions(lse_base=10)


def test_violations_name_the_keys_that_a_recipe_breaks():
    assert violations(Domain(), Recipe()) == []
    recipe = Recipe(group=3, scale=-1.0, q_lens=(1,), k_lens=(17,))
    assert set(violations(Domain(group=16, ragged=False), recipe)) == {
        *("group", "scale", "ragged", "queries")
    }


def test_only_static_keys_change_the_compile_key():
    domain = Domain(static="head_dim")
    assert compile_key(domain, Recipe(group=2)) == compile_key(domain, Recipe(group=3))
    assert compile_key(domain, Recipe(head_dim=32)) != compile_key(domain, Recipe())
