"""Merging partial results."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.merge_model import MergeModel, run_merge
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Variation
from sparsecheck.properties.triggers import COMMON, Triggers, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Merge

MERGING = "merging"


@fault(MERGING, "lses", "natural LSEs are merged as if in base 2", needs=(MERGING,))
def merges_in_base_two(lses: Any, problem: Merge) -> Any:
    return lses * np.float32(np.log(2))


@fault(MERGING, "lses", "only the first eight parts are merged", needs=(MERGING,))
def merges_eight_parts(lses: Any, problem: Merge) -> Any:
    return np.where(np.arange(lses.shape[2]) < 8, lses, -np.inf)


@fault(MERGING, "lses", "a part whose LSE is 0 is taken for empty", needs=(MERGING,))
def zero_lse_part_dropped(lses: Any, problem: Merge) -> Any:
    return np.where(lses == 0, -np.inf, lses)


@fault(
    MERGING, "largest", "the parts' weights are not taken against their maximum", needs=(MERGING,)
)
def merges_without_maximum(largest: Any, at: MergeModel) -> Any:
    return 0 * largest


@fault(MERGING, "largest", "a row whose parts are all empty gives NaN", needs=(MERGING,))
def all_parts_empty_is_nan(largest: Any, at: MergeModel) -> Any:
    return at.logits.max(axis=2, keepdims=True)


@fault(
    MERGING, "outs", "an empty part's out is multiplied by 0, so its NaN survives", needs=(MERGING,)
)
def empty_part_is_read(outs: Any, problem: Merge) -> Any:
    return problem.partial_out


@fault(MERGING, "lse", "the merged LSE is that of the largest part", needs=(MERGING,))
def merged_lse_is_largest(lse: Any, at: MergeModel) -> Any:
    return np.where(np.isinf(lse), lse, at.largest)


def part_order(recipe: Recipe, case: Case) -> Variation | None:
    reversed_parts = {name: x[:, :, ::-1].copy() for name, x in case.problem.inputs().items()}
    return Variation([(recipe, case.having(**reversed_parts))])


def _is_empty(facts: Facts) -> Flags:
    return np.isinf(facts.case.problem_as(Merge).partial_lse)


_TRIGGERS: Triggers = {
    "one part": lambda f: _is_empty(f).shape[2] == 1,
    "an empty part": lambda f: _is_empty(f).any(),
    "only empty parts": lambda f: _is_empty(f).all(axis=2).any(),
    "NaN in an empty part": lambda f: np.isnan(f.case.problem_as(Merge).partial_out).any(),
}
HINTS = {
    "merge": SearchHints(
        (part_order, relations.unselected_keys, relations.strides),
        some_of(COMMON, "strided") | _TRIGGERS,
        model=run_merge,
        usual={"parts": 2},
        mutant_sizes={"value_dim": "24,136"},
    )
}
