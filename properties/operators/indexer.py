"""DeepSeek V3.2's fp8 scoring of keys."""

from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.faults.run import Run
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.operators.ranges import OF_RANGES, modelled_ranges, range_lengths
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import COMMON, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Indexer

SCORING, _NEEDS = "scoring", ("scoring",)


class Scored(NamedTuple):
    problem: Indexer
    weights: Floats  # [rows, heads]
    dots: Floats  # [rows, heads, keys]


def run_indexer(case: Case, run: Run) -> Tensors:
    problem = case.problem_as(Indexer)
    dots = run.stage("dots", problem.q @ problem.k[:, 0].T, problem)
    if run.strikes("scaled_dots"):
        dots = run.stage("scaled_dots", dots * problem.k_scale, problem) / problem.k_scale
    weights = run.stage("head_weights", problem.weights, problem)
    at = Scored(problem, weights, dots)
    sums = (weights[:, None] @ run.stage("relu", dots.clip(0), at))[:, 0]
    k_scale = run.stage("k_scale", problem.k_scale, problem)
    logits = run.stage("raw_logits", run.stage("sums", sums, at) * k_scale, problem)
    return {"logits": np.where(modelled_ranges(problem, run), logits, -np.inf)[:, None]}


@fault(SCORING, "relu", "the ReLU is missing", needs=_NEEDS)
def no_relu(relu: Any, at: Scored) -> Any:
    return at.dots


@fault(SCORING, "sums", "the ReLU follows the weights, which may be negative", needs=_NEEDS)
def relu_after_weights(sums: Any, at: Scored) -> Any:
    return (at.weights[..., None] * at.dots).clip(0).sum(axis=1)


@fault(SCORING, "k_scale", "the keys' scales are ignored", needs=_NEEDS)
def ignores_k_scale(k_scale: Any, problem: Indexer) -> Any:
    return np.ones_like(k_scale)


@fault(SCORING, "k_scale", "the keys' scales are read without their tile's offset", needs=_NEEDS)
def k_scale_of_first_tile(k_scale: Any, problem: Indexer) -> Any:
    return k_scale[np.arange(problem.keys) % 64]


@fault(SCORING, "head_weights", "heads past the largest power of two are dropped", needs=_NEEDS)
def heads_round_down(weights: Any, problem: Indexer) -> Any:
    return weights * (np.arange(problem.heads) < 2 ** (problem.heads.bit_length() - 1))


@fault(SCORING, "dots", "the products are rounded to bfloat16", needs=_NEEDS)
def dots_in_bfloat16(dots: Any, problem: Indexer) -> Any:
    return PRECISIONS["bfloat16"].round(dots)


def head_order(recipe: Recipe, case: Case) -> Variation | None:
    problem = case.problem_as(Indexer)
    mirrored = case.having(q=problem.q[:, ::-1].copy(), weights=problem.weights[:, ::-1].copy())
    return Variation([(recipe, mirrored)])


def moved_factor(recipe: Recipe, case: Case) -> Variation | None:
    """A factor counts the same in the weights as in the keys' scales."""
    problem = case.problem_as(Indexer)
    moved = case.having(weights=4 * problem.weights, k_scale=problem.k_scale / 4)
    return Variation([(recipe, moved)])


HINTS = {
    "indexer": SearchHints(
        (head_order, moved_factor, relations.strides),
        some_of(COMMON, "ragged tail", "group is no power of two", "group above 16", "strided")
        | some_of(COMMON, "D is no power of two", "NaN past the end")
        | OF_RANGES
        | {"an empty range": lambda f: (range_lengths(f) == 0).any()},
        model=run_indexer,
        keys_each=0.5,
        favourites={"window": ("none",) * 16},
        openers=({"head_dim": 64, "group": 16}, {"head_dim": 128, "group": 32}),
    )
}
