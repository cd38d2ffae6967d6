import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck import InputError
from sparsecheck.oracle import evaluate
from sparsecheck.spec.build import build_case
from sparsecheck.spec.encoding import COUNTS, DEAD_MEMORY, ORDERS, PADS, Encoding
from sparsecheck.spec.recipe import Recipe
from support import ROOT
from support.frozen import BASE, VARIANTS


@pytest.mark.parametrize("name", VARIANTS)
def test_a_released_recipe_always_gives_the_same_tensors(name):
    digests = json.loads((ROOT / "tests" / "samples" / "digests.json").read_text())
    assert build_case(VARIANTS[name]).digest()[:16] == digests[name]


def test_every_encoding_of_a_problem_has_one_answer():
    recipe = replace(BASE, pattern="shared", empty_rows=True)
    expected = evaluate(build_case(recipe)).values
    stored = set()
    choices = zip(itertools.cycle(PADS), itertools.product(COUNTS, ORDERS, (False, True)))
    for (pad, (counts, order, holes)), dead in zip(choices, itertools.cycle(DEAD_MEMORY)):
        encoding = Encoding(
            layout="packed", width=6, counts=counts, pad=pad, order=order, holes=holes
        )
        case = build_case(replace(recipe, encoding=replace(encoding, dead_memory=dead)))
        stored.add(case.digest())
        for name, values in evaluate(case).values.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-12, atol=1e-14)
    assert len(stored) == 18


def test_an_oversized_recipe_is_refused_before_anything_is_allocated():
    with pytest.raises(InputError, match="expected at most 536,870,912"):
        build_case(Recipe(q_lens=(10**9,), k_lens=(10**9,)))
