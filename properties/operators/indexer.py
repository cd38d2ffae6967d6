"""DeepSeek V3.2's fp8 scoring of keys."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.faults.heads import Run
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.operators.ranges import OF_RANGES, modelled_ranges, range_lengths
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import COMMON, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.precision import PRECISIONS

SCORING, _OPS = "scoring", ("indexer",)


def _model(case: Case, run: Run) -> Tensors:
    dots = run.stage("dots", case.q @ case.k[:, 0].T, case)  # [rows, heads, keys]
    weights = run.stage("head_weights", case.extras["weights"], case)
    sums = (weights[:, None] @ run.stage("relu", dots.clip(0), dots))[:, 0]
    logits = run.stage("sums", sums, (weights, dots)) * run.stage(
        "k_scale", case.extras["k_scale"], case
    )
    return {"logits": np.where(modelled_ranges(case, run), logits, -np.inf)[:, None]}


@fault(SCORING, "relu", "the ReLU is missing", ops=_OPS)
def no_relu(relu: Any, dots: Floats) -> Any:
    return dots


@fault(SCORING, "sums", "the ReLU follows the weights, which may be negative", ops=_OPS)
def relu_after_weights(sums: Any, at: tuple[Floats, Floats]) -> Any:
    weights, dots = at
    return (weights[..., None] * dots).clip(0).sum(axis=1)


@fault(SCORING, "k_scale", "the keys' scales are ignored", ops=_OPS)
def ignores_k_scale(k_scale: Any, case: Case) -> Any:
    return np.ones_like(k_scale)


@fault(SCORING, "k_scale", "the keys' scales are read without their tile's offset", ops=_OPS)
def k_scale_of_first_tile(k_scale: Any, case: Case) -> Any:
    return k_scale[np.arange(case.keys) % 64]


@fault(SCORING, "head_weights", "heads past the largest power of two are dropped", ops=_OPS)
def heads_round_down(weights: Any, case: Case) -> Any:
    return weights * (np.arange(case.heads) < 2 ** (case.heads.bit_length() - 1))


@fault(SCORING, "dots", "the products are rounded to bfloat16", ops=_OPS)
def dots_in_bfloat16(dots: Any, case: Case) -> Any:
    return PRECISIONS["bfloat16"].round(dots)


def head_order(recipe: Recipe, case: Case) -> Variation | None:
    extras = case.extras | {"weights": case.extras["weights"][:, ::-1].copy()}
    return Variation([(recipe, replace(case, q=case.q[:, ::-1].copy(), extras=extras))])


def moved_factor(recipe: Recipe, case: Case) -> Variation | None:
    """A factor counts the same in the weights as in the keys' scales."""
    moved = {"weights": 4 * case.extras["weights"], "k_scale": case.extras["k_scale"] / 4}
    return Variation([(recipe, replace(case, extras=case.extras | moved))])


HINTS = {
    "indexer": SearchHints(
        (head_order, moved_factor, relations.strides),
        some_of(COMMON, "ragged tail", "group is no power of two", "group above 16", "strided")
        | some_of(COMMON, "D is no power of two", "NaN past the end")
        | OF_RANGES
        | {"an empty range": lambda f: (range_lengths(f) == 0).any()},
        model=_model,
        has_common_faults=False,
        stage_causes={"logits": "a product, its weight or its key's scale is wrong"},
        keys_each=0.5,
        favourites={"window": ("none",) * 16},
        openers=({"head_dim": 64, "group": 16}, {"head_dim": 128, "group": 32}),
    )
}
