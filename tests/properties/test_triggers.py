"""The strategies reach each input that has exposed a fault in a public kernel.

Triggers are read off the built tensors, so a recipe that only claims one does not count.
"""

import itertools
from collections import Counter

import numpy as np
import pytest

from sparsecheck.properties.coverage import TRIGGERS_OF, triggers_of
from sparsecheck.recipes.build import build_case
from support import CAPABILITIES_BY_OP, OTHER_OPS, OUR_CAPABILITIES, generated

# One from each kind. Every pair of these must occur together.
CROSSED = {
    "maxima fall by 100",
    "a row of only padding",
    "holes",
    "unsorted",
    "live ids behind a count",
    "ragged tail",
    "NaN past the end",
    "unequal sequences",
    "Tq < Tk with differing rows",
    "group differs from Hkv, both above 1",
    "Dv differs from D",
    "strided",
    "another scale",
    "a block that none selects",
}


def test_every_trigger_is_reached_alone_and_crossed_with_the_others():
    recipes = generated(OUR_CAPABILITIES, each=30)
    found = [set(triggers_of(build_case(recipe))) for recipe in recipes]
    counts = Counter(itertools.chain(*found))
    assert {name: counts[name] for name in TRIGGERS_OF["nsa"] if counts[name] < 2} == {}

    crossings = {pair for names in found for pair in itertools.permutations(names & CROSSED, 2)}
    assert set(itertools.permutations(CROSSED, 2)) - crossings == set()
    for name in CROSSED:
        assert any(name not in names for names in found)

    assert len(set(recipes)) == len(recipes)
    assert np.mean([recipe.blocks_spanned >= 3 for recipe in recipes]) >= 0.5
    assert {recipe.group for recipe in recipes} >= {*range(1, 17), 32}


@pytest.mark.parametrize("op", OTHER_OPS)
def test_each_operator_reaches_all_its_triggers_inside_its_domain(op):
    capabilities, missing = CAPABILITIES_BY_OP[op], set(TRIGGERS_OF[op])
    for recipe in generated(capabilities, each=20):
        assert capabilities.violations(recipe) == []
        if missing:
            missing -= set(triggers_of(build_case(recipe)))
    assert missing == set()
