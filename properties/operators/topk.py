"""The best columns in each row's range."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.faults.run import Run
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.operators.ranges import OF_RANGES, modelled_ranges, range_lengths
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import COMMON, Triggers, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import TopK

CHOICE, _NEEDS = "top-k", ("choice",)


def run_topk(case: Case, run: Run) -> Tensors:
    problem = case.problem_as(TopK)
    scores, inside = problem.scores, run.stage("candidates", modelled_ranges(problem, run), problem)
    ranks = np.nan_to_num(run.stage("ranks", scores, problem).astype(np.float64), nan=np.inf)
    ranks, spare = np.where(inside, ranks, -np.inf), run.stage("past_the_row", -np.inf, problem)
    ranks = np.pad(ranks, [(0, 0), (0, problem.top_k)], constant_values=spare)
    # Which ties win matters once a fault has made unequal scores tie.
    if run.walk.backwards:
        order = ranks.argsort(kind="stable")[:, ::-1][:, : problem.top_k]
    else:
        order = (-ranks).argsort(kind="stable")[:, : problem.top_k]
    is_filled = np.arange(problem.top_k) < run.stage("top_k", problem.top_k, problem)
    best = np.where(is_filled & (np.take_along_axis(ranks, order, 1) > -np.inf), order, -1)
    ranks = np.where(best < 0, problem.keys, best).argsort().argsort()
    listed = Axis(ranks, (best >= 0).sum(axis=1, keepdims=True), problem)
    best = np.where(covered(run.fault, "listed_columns", listed), best, -1)
    indices = run.stage("chosen", best, problem)
    chosen = np.sort(_scores_of(indices, problem))[:, ::-1]
    return {"indices": indices[:, None].astype(np.float64), "top_scores": chosen[:, None]}


def _scores_of(indices: Integers, problem: TopK) -> Floats:
    padded = np.pad(problem.scores, [(0, 0), (0, 1)], constant_values=-np.inf)
    return np.take_along_axis(padded, indices.clip(max=problem.keys), axis=1)


@fault(CHOICE, "ranks", "scores are compared in 16 bits", follows_order=True, needs=_NEEDS)
def ranks_in_half(scores: Any, problem: TopK) -> Any:
    return PRECISIONS["float16"].round(scores)


@fault(CHOICE, "ranks", "negative scores are ordered by their bits, and so backwards", needs=_NEEDS)
def negative_bits_not_flipped(scores: Any, problem: TopK) -> Any:
    return scores.view(np.int32)


@fault(CHOICE, "ranks", "scores are ranked by their size, without their sign", needs=_NEEDS)
def ranks_by_size(scores: Any, problem: TopK) -> Any:
    return abs(scores)


@fault(CHOICE, "ranks", "only a range's first 1,024 scores are candidates", needs=_NEEDS)
def candidates_overflow(scores: Any, problem: TopK) -> Any:
    return np.where(np.arange(problem.keys) < problem.starts[:, None] + 1024, scores, -np.inf)


@fault(CHOICE, "chosen", "a short row is padded with column 0", needs=_NEEDS)
def pads_with_zero(indices: Any, problem: TopK) -> Any:
    return indices.clip(0)


@fault(CHOICE, "chosen", "the indices count from the range's start", needs=_NEEDS)
def relative_indices(indices: Any, problem: TopK) -> Any:
    return np.where(indices < 0, -1, indices - problem.starts[:, None])


@fault(CHOICE, "chosen", "of the scores that equal the threshold, only one is taken", needs=_NEEDS)
def drops_ties(indices: Any, problem: TopK) -> Any:
    scores = _scores_of(indices, problem)
    return np.where((scores == scores[:, -1:]).cumsum(axis=1) > 1, -1, indices)


@fault(CHOICE, "chosen", "equal scores all give the same column", needs=_NEEDS)
def ties_repeat_a_column(indices: Any, problem: TopK) -> Any:
    scores, slots = _scores_of(indices, problem), np.arange(problem.top_k)
    leader = np.maximum.accumulate(slots * (scores != np.roll(scores, 1, axis=1)), axis=1)
    return np.where(indices < 0, -1, np.take_along_axis(indices, leader, axis=1))


def mirrored_columns(recipe: Recipe, case: Case) -> Variation | None:
    problem = case.problem_as(TopK)
    starts, ends = problem.keys - problem.ends, problem.keys - problem.starts
    mirrored = case.having(scores=problem.scores[:, ::-1].copy(), starts=starts, ends=ends)
    return Variation([(recipe, mirrored)])


def _choice(facts: Facts) -> TopK:
    return facts.case.problem_as(TopK)


def _last_row(facts: Facts) -> Floats:
    """The scores in the longest range, the best first."""
    row, problem = range_lengths(facts).argmax(), _choice(facts)
    return np.sort(problem.scores[row, problem.starts[row] : problem.ends[row]])[::-1]


_TRIGGERS: Triggers = {
    "a row shorter than k": lambda f: (range_lengths(f) < _choice(f).top_k).any(),
    "a row of exactly k": lambda f: (range_lengths(f) == _choice(f).top_k).any(),
    "a tie at the threshold": lambda f: 0 in np.diff(_last_row(f)[_choice(f).top_k - 1 :][:2]),
    "1,000 near-equal scores": lambda f: len(row := _last_row(f)) > 1000 and np.ptp(row) < 1e-3,
    "an infinite score": lambda f: np.isinf(_last_row(f)).any(),
    "NaN outside a range": lambda f: np.isnan(_choice(f).scores).any(),
}
HINTS = {
    "topk": SearchHints(
        (mirrored_columns, relations.unselected_keys, relations.strides),
        some_of(COMMON, "strided") | OF_RANGES | _TRIGGERS,
        model=run_topk,
        keys_each=12,
        stretches=(1, 1, 1, 4, 16, 48),
        most_queries=12,
        favourites={"window": ("none",) * 48, "scores": ("near-equal", "ties")},
        usual={"top_k": 64},
        openers=({"dtype": "float32", "top_k": 64}, {"top_k": 2048}),
    )
}
