"""The few causes that a controlled experiment shows, although no model gives their values."""

import itertools
from dataclasses import replace

from sparsecheck.properties.diagnosis.appearance import is_slight
from sparsecheck.properties.diagnosis.evidence import Evidence, evidence_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.fresh import FreshCases
from sparsecheck.properties.diagnosis.study import NAN, REUSED, STRIDED, VALUES, Study, grown
from sparsecheck.properties.faults import Cause
from sparsecheck.properties.faults.dead_memory import DEAD_MEMORY
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Result

STRIDES = Cause("strides", "strides are ignored or misread")
STALE = Cause("stale", "something is kept from another call, whose values differ")
FINITE_FLOOR = Cause(
    "finite-floor", "logits far below 0 are lost: the maximum's start or the mask's fill is finite"
)
SUGGESTIONS = STRIDES, DEAD_MEMORY, STALE, FINITE_FLOOR
_BY_STORAGE = {STRIDED: STRIDES, REUSED: STALE, NAN: DEAD_MEMORY}
_LOW = "negative", "very-negative", "bottomless"
_CONTROLS = 3


def infer(experiments: Experiments, study: Study) -> Cause | None:
    cause = _lead(experiments, study)
    return cause if cause and _is_otherwise_right(experiments, study.tamed.recipe) else None


def infer_for_a_race(experiments: Experiments, recipe: Recipe) -> Cause | None:
    """A stray read differs between launches too."""
    is_stray = reads_dead_memory(experiments, recipe) and _is_otherwise_right(experiments, recipe)
    return DEAD_MEMORY if is_stray else None


def _is_otherwise_right(experiments: Experiments, failure: Recipe) -> bool:
    """In a tiny case, a fault of any kind may need an extreme to show. With room it does not."""
    plain = replace(failure, values="normal").stored(strided=False, reused=False)
    plain = plain.stored(dead_memory="junk" if failure.encoding.dead_memory == "nan" else "plain")
    roomy = itertools.islice(FreshCases(experiments, plain, []), _CONTROLS)
    evidence = (evidence_of(experiments.trial(recipe)) for recipe, _ in roomy)
    return not any(each and each.is_clear() for each in evidence)


def _lead(experiments: Experiments, study: Study) -> Cause | None:
    small = study.small
    is_finite = small is None or small.is_finite() or small.is_poison()
    may_be_stray = STRIDED in study.needs or small is None or not is_finite
    if may_be_stray and reads_dead_memory(experiments, study.tamed.recipe):
        return DEAD_MEMORY
    if by_storage := [cause for need, cause in _BY_STORAGE.items() if need in study.needs]:
        return by_storage[0]
    return FINITE_FLOOR if _loses_low_logits(experiments, study) else None


def reads_dead_memory(experiments: Experiments, recipe: Recipe) -> bool:
    """A stray read can look like any fault where the inputs are copied first, without margins."""
    for dtype in dict.fromkeys((recipe.dtype, "float16")):  # a fallback for bfloat16 copies too
        finite = replace(recipe, dtype=dtype).stored(strided=False, dead_memory="junk")
        poisoned = evidence_of(experiments.trial(finite.stored(dead_memory="nan")))
        if poisoned and not poisoned.is_finite() and experiments.fails(finite) is False:
            return True
    return False


def _loses_low_logits(experiments: Experiments, study: Study) -> bool:
    """The forward fails where all logits lie far below 0, and not where they lie far above."""
    recipe, evidence = study.tamed.recipe, study.small
    if VALUES not in study.needs or recipe.values not in _LOW or not recipe.operator.attends:
        return False
    if evidence is None or evidence.in_backward or is_slight(evidence, evidence.failing[0]):
        return False
    rising = replace(grown(experiments, recipe).stored(order="ascending"), values="rising")
    return experiments.fails(rising) is False and _passes_mirrored(experiments, evidence)


def _passes_mirrored(experiments: Experiments, evidence: Evidence) -> bool:
    """With -q the logits are as large, and positive. An overflow strikes those too."""
    mirrored = evidence.case.having(q=-evidence.case.attention.q)
    if (tensors := experiments.launch(evidence.recipe, mirrored)) is None:
        return False
    return not any(each.is_wrong for each in compare(mirrored, Result(tensors)).values())
