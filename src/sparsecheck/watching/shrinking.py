"""Make a live model's wrong call small, and explain it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparsecheck.properties.diagnosis import Diagnosis, diagnose, investigate
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.matches import clear_causes, still_explain
from sparsecheck.properties.search.shrinking import CLEAR_SHARE, largest_share
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.stored_tensors import arguments_of, recipe_holding
from sparsecheck.spec.axes import Shapes, read_shapes
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import Status
from sparsecheck.watching import cutting

_MOST_COMPARED = 3  # of the smallest failures; a cause must explain each


def investigate_call(runner: Runner, found: Trial, seconds: float) -> tuple[Trial, Diagnosis]:
    """The result holds none of the model's values, if generated ones fail in the same way."""
    if found.verdict.status is Status.HANG:  # every attempt would cost a whole timeout
        return found, Diagnosis()
    deadline = time.monotonic() + seconds
    steps = [found]
    while time.monotonic() < deadline and (smaller := _first_alike(runner, steps[-1], deadline)):
        steps.append(smaller)
    # So small a case may pass by luck on other values, so the larger ones are tried too.
    for step in reversed(steps):
        if (generated := _generated(runner, step)) and _has_the_cause_of(step, generated):
            return investigate(runner, generated, max(1.0, deadline - time.monotonic()))
        if time.monotonic() > deadline:
            break
    return steps[-1], diagnose(runner, steps[-_MOST_COMPARED:])


def _first_alike(runner: Runner, failure: Trial, deadline: float) -> Trial | None:
    for recipe in _smaller(failure.recipe):
        trial = run_trial(runner, recipe)
        if _is_alike(trial, failure):
            return trial
        if time.monotonic() > deadline:
            break
    return None


def _generated(runner: Runner, failure: Trial) -> Trial | None:
    recipe = replace(failure.recipe, tensors=None)
    if recipe.scale == recipe.head_dim**-0.5:
        recipe = replace(recipe, scale=None)
    recipe = replace(recipe, picks=recipe.encoding.width)
    if runner.capabilities.violations(recipe):
        return None
    trial = run_trial(runner, recipe)
    return trial if _is_alike(trial, failure) else None


def _has_the_cause_of(failure: Trial, other: Trial) -> bool:
    causes = clear_causes(evidence_of(failure))
    return not causes or bool(still_explain(evidence_of(other), causes))


def _is_alike(trial: Trial, failure: Trial) -> bool:
    is_clear = largest_share(trial) >= min(largest_share(failure), CLEAR_SHARE)
    return (trial.symptom, trial.error) == (failure.symptom, failure.error) and is_clear


def _smaller(recipe: Recipe) -> Iterator[Recipe]:
    """The kernel is run on each, so a cut need not keep any answer. It need only be a case."""
    case = build_case(recipe)
    if case.has_gradients:
        yield recipe_holding(case.forward_only())
    given = arguments_of(case)
    for cut in _cuts(read_shapes(case.op, given)):
        try:
            smaller = _like(case, cutting.cut_arguments(case.op, given, cut))
        except InputError:
            continue
        if _size(smaller) < _size(case):
            yield recipe_holding(smaller)


def _like(case: Case, given: dict[str, Any]) -> Case:
    smaller = Case.of(case.op, conventions=case.conventions, **given)
    return replace(smaller.laid_out(tokens=case.layout.tokens), knobs=case.knobs)


def _size(case: Case) -> int:
    return sum(array.size for array in case.problem.inputs().values())


def _cuts(shapes: Shapes) -> Iterator[cutting.Cut]:
    """Those with the largest savings first."""
    sizes, q_lens, k_lens = shapes
    yield from (cutting.sequences(shapes, *half) for half in _halves(len(q_lens)))
    if sizes.get("Hkv", 1) > 1:
        yield from (cutting.kv_heads(shapes, *half) for half in _halves(sizes["Hkv"]))
    else:
        yield from (cutting.query_heads(*half) for half in _halves(sizes.get("Hq", 1)))
    if len(q_lens) > 1 or "capacity" in sizes:
        return
    (queries,), (keys,) = q_lens, k_lens
    for dropped in dict.fromkeys(
        max(1, max(queries, keys) // share) for share in (2, 4, 16, 2**17)
    ):
        fewer_queries, fewer_keys = max(1, queries - dropped), max(1, keys - dropped)
        yield cutting.tokens(slice(fewer_queries), slice(fewer_keys))
        yield cutting.tokens(slice(-fewer_queries, None), slice(-fewer_keys, None))


def _halves(count: int) -> list[tuple[int, int]]:
    return [(0, count // 2), (count // 2, count)] if count > 1 else []
