"""Merging partial results."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.heads import Run
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import COMMON, Triggers, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Merge

MERGING = "merging"


def _model(case: Case, run: Run) -> Tensors:
    problem = case.problem_as(Merge)
    unit = np.float32(np.log(2) if problem.in_base_2 else 1)
    is_empty = np.isinf(problem.partial_lse)
    lses = run.stage("lses", np.where(is_empty, -np.inf, unit * problem.partial_lse), problem)
    largest = lses.max(axis=2, keepdims=True)
    largest = run.stage("largest", np.where(np.isinf(largest), 0, largest), lses)
    weights = np.exp(lses - largest)
    outs = run.stage("outs", np.where(is_empty[..., None], 0, problem.partial_out), problem)
    total = weights.sum(axis=2, keepdims=True)
    out = (weights[..., None] * outs).sum(axis=2) / np.where(
        np.isinf(lses).all(2)[..., None], 1, total
    )
    return {"out": out, "lse": run.stage("lse", largest + np.log(total), largest)[..., 0] / unit}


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
def merges_without_maximum(largest: Any, lses: Floats) -> Any:
    return 0 * largest


@fault(MERGING, "largest", "a row whose parts are all empty gives NaN", needs=(MERGING,))
def all_parts_empty_is_nan(largest: Any, lses: Floats) -> Any:
    return lses.max(axis=2, keepdims=True)


@fault(
    MERGING, "outs", "an empty part's out is multiplied by 0, so its NaN survives", needs=(MERGING,)
)
def empty_part_is_read(outs: Any, problem: Merge) -> Any:
    return problem.partial_out


@fault(MERGING, "lse", "the merged LSE is that of the largest part", needs=(MERGING,))
def merged_lse_is_largest(lse: Any, largest: Floats) -> Any:
    return np.where(np.isinf(lse), lse, largest)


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
        model=_model,
        usual={"parts": 2},
        mutant_sizes={"value_dim": "24,136"},
    )
}
