"""Reason out a cause where no known fault matches. Each step rules out one part of a kernel."""

from collections.abc import Iterable
from dataclasses import replace

from sparsecheck.properties.diagnosis import needs
from sparsecheck.properties.diagnosis.appearance import is_slight, plain_to_see
from sparsecheck.properties.diagnosis.attended import misread_values, wrong_pairs
from sparsecheck.properties.diagnosis.evidence import CLEAR_SHARE, MAX_PAIRS, Evidence, evidence_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.fits import fitted_cause
from sparsecheck.properties.diagnosis.matches import IN_BACKWARD, causes_of
from sparsecheck.properties.diagnosis.pairs import Pairs
from sparsecheck.properties.diagnosis.study import JUNK, NAN, REUSED, STRIDED, VALUES, Study, grown
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.attention import Attention

STRIDES = "strides are ignored or misread"
DEAD_MEMORY = FAULTS["loads-dead-memory"].cause
_BY_STORAGE = {
    STRIDED: STRIDES,
    REUSED: "something is kept from another call, whose values differ",
    NAN: DEAD_MEMORY,
    JUNK: "memory outside the selected keys is read, and reaches the result",
    needs.PAD: "padding other than -1 is not treated as padding",
    needs.SHUFFLED_PAGES: "pages are taken to lie in order: the block table is not followed",
    needs.PAGED: "a key's page, or its place in the page, is worked out wrongly",
    needs.MASK: "the mask is read wrongly, although the same blocks as indices are not",
}
_IMPRECISE = "the errors are small: some value or sum is kept in too few bits"
_SUMMED_IN_HALF = (
    "the errors are small, and in dk or dv alone: their sums over queries or heads are kept in too "
    "few bits"
)
_BY_ELIMINATION = {
    ("out",): "the keys and the LSE are right: the weights or their product with V are wrong",
    ("out", "lse"): "the keys are right and the logits are not: q or K is read wrongly",
    ("dq",): "the keys, dk and dv are right: dq's own ds or its product with K is wrong",
    ("dk",): "the keys, dq and dv are right: dk's own ds or its product with q is wrong",
    ("dv",): "the keys, dq and dk are right: the product of p and dO is wrong",
    ("dq", "dk"): "the keys and dv are right: ds is wrong",
    ("dk", "dv"): "the keys and dq are right: the p of dk and dv is wrong",
    ("dq", "dk", "dv"): "the keys are right and all gradients are not: p or dO is wrong",
}


def reads_dead_memory(experiments: Experiments, recipe: Recipe) -> bool:
    """A stray read can look like any fault where the inputs are copied first, without margins."""
    for dtype in dict.fromkeys((recipe.dtype, "float16")):  # a stand-in for bfloat16 copies too
        plain = replace(recipe, dtype=dtype).stored(strided=False, dead_memory="plain")
        poisoned = evidence_of(experiments.trial(plain.stored(dead_memory="nan")))
        if poisoned and not poisoned.is_finite() and experiments.fails(plain) is False:
            return True
    return False


def infer(experiments: Experiments, study: Study, doubted: tuple[str, ...]) -> str:
    """`doubted` are known faults that matched one failing case and not another."""
    small, needed = study.small, study.needs
    is_finite = small is None or small.is_finite() or small.is_poison()
    may_be_stray = STRIDED in needed or small is None or not is_finite
    if may_be_stray and reads_dead_memory(experiments, study.tamed.recipe):
        return DEAD_MEMORY
    if by_storage := [cause for need, cause in _BY_STORAGE.items() if need in needed]:
        return by_storage[0]
    wrong = {name: c for name, c in study.tamed.verdict.comparisons.items() if c.is_wrong}
    is_barely_wrong = bool(wrong) and all(c.share <= CLEAR_SHARE for c in wrong.values())
    is_imprecise = is_slight(small, small.failing[0]) if small else is_barely_wrong
    if needs.SPLITS in needed:
        return "one split is right: the slots are divided, or the splits merged, wrongly"
    if needs.LEFT_PADDED in needed:
        return "right padding works: the place of a left-padded sequence's first key is wrong"
    if needs.NEGATIVE_SCALE in needed and (VALUES in needed or not is_finite):
        return "the scale is applied after the mask or the maximum, so a negative one flips it"
    needs_range = VALUES in needed and not (is_imprecise or study.tamed.recipe.operator.has_ranges)
    if needs_range and needs.SCALE in needed and small and _product_overflows(small.case.attention):
        return FAULTS["product-in-half"].cause
    if needs_range and (cause := _by_range(experiments, study)):
        return cause
    if small and "logits" in small.got and small.misplaces_infinity("logits"):
        return "a key outside a row's range is taken for inside, or the reverse"
    if small and not is_finite:
        return _by_nan(small, needed)
    for evidence in filter(None, (study.large, small)):
        known = (cause for cause in causes_of(evidence) if cause not in doubted)
        is_telling = evidence is study.large and not study.needs_extremes
        if cause := (is_telling and next(known, "")) or _measured(experiments, evidence, needed):
            return cause
    return _by_precision(wrong) if is_imprecise else ""


def _by_precision(failing: Iterable[str]) -> str:
    return _SUMMED_IN_HALF if set(failing) <= {"dk", "dv"} else _IMPRECISE


def _product_overflows(problem: Attention) -> bool:
    pairs = Pairs(problem)
    products = pairs.logits[pairs.due > 0] / problem.scale
    return bool((abs(products) > problem.precision.largest).any())


def _by_range(experiments: Experiments, study: Study) -> str:
    recipe, evidence = study.tamed.recipe, study.small
    if evidence and evidence.in_backward:
        overflow = IN_BACKWARD + "exp is taken of masked or padded keys, and overflows"
        return "" if evidence.is_finite() else overflow
    ascending = grown(experiments, recipe).stored(order="ascending")
    low, rising, falling = (
        experiments.fails(replace(ascending, values=family))
        for family in ("negative", "rising", "falling")
    )
    if (low or recipe.values in ("very-negative", "bottomless")) and not rising:
        return "logits far below 0 are lost: the maximum's start or the mask's fill is finite"
    if falling and not rising:
        return "a block far below the one before it breaks the softmax: the maximum is not running"
    if rising and not falling and needs.SEVERAL_BLOCKS not in study.needs:
        return "logits far above 0 are clipped or overflow, even within one block"
    if rising and not falling:
        return "a block far above the one before it breaks the softmax: the maximum lags behind"
    if rising or (evidence and not evidence.is_finite()):
        return "exp overflows or underflows: the maximum that is subtracted is not the row's"
    return ""


def _by_nan(evidence: Evidence, needed: list[str]) -> str:
    prefix = IN_BACKWARD if evidence.in_backward else ""
    problem = evidence.case.problem
    has_empty_rows = isinstance(problem, Attention) and not Pairs(problem).due.any(axis=2).all()
    if has_empty_rows and (needs.EMPTY_ROWS in needed or needs.UNEQUAL in needed):
        return f"{prefix}a row that sees no key gives NaN"
    return f"{prefix}ordinary values give NaN, as a wholly masked tile does by -inf - -inf"


def _by_stage(evidence: Evidence, name: str) -> str:
    """Only a kernel that returns its first stage shows that the fault lies in a later one."""
    case = evidence.case
    cause = HINTS[case.op].stage_causes.get(name, "") * (case.results[0] in evidence.returned)
    if name == "indices":
        return cause
    return plain_to_see(evidence, name) or (_IMPRECISE if is_slight(evidence, name) else cause)


def _measured(experiments: Experiments, evidence: Evidence, needed: list[str]) -> str:
    problem, failing = evidence.case.problem, evidence.failing
    if not evidence.is_finite() or problem.queries * problem.heads * problem.keys > MAX_PAIRS:
        return ""
    name = "dv" if "dv" in failing else failing[0]  # dv depends on the least
    if type(problem) is not Attention or problem.sinks is not None:
        return _by_stage(evidence, name)
    if problem.v_in_k and evidence.in_backward:  # dkv is a sum, which reveals neither part
        return _by_stage(evidence, name)
    pairs = Pairs(problem)
    if cause := plain_to_see(evidence, name) or (
        name == "out" and misread_values(experiments, evidence)
    ):
        return cause
    in_mask = wrong_pairs(experiments, evidence, pairs, "out" if name == "lse" else name)
    if cause := in_mask or fitted_cause(evidence, pairs, name):
        return cause
    if is_slight(evidence, name):
        return _by_precision(failing)
    if name == "lse" and needs.SEVERAL_BLOCKS in needed:
        return "the LSE is right for one block only: it is not made of the running maximum and sum"
    if name == "lse":
        return "out is right, so the LSE's own formula or store is wrong"
    if in_mask == "" and needs.ODD_DIM in needed:
        return "the keys are right: channels past D enter a product, or a row stride is padded"
    is_complete = evidence.in_backward or "lse" in evidence.got
    return _BY_ELIMINATION.get(tuple(failing), "") if in_mask == "" and is_complete else ""
