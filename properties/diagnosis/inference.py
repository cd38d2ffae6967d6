"""Reason out a cause where no known fault matches. Each step rules out one part of a kernel."""

from collections.abc import Iterable
from dataclasses import replace

from sparsecheck.properties.diagnosis import needs
from sparsecheck.properties.diagnosis.appearance import is_slight, plain_to_see
from sparsecheck.properties.diagnosis.attended import misread_values, wrong_pairs
from sparsecheck.properties.diagnosis.evidence import CLEAR_SHARE, MAX_PAIRS, Evidence, evidence_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.fits import fitted_cause
from sparsecheck.properties.diagnosis.matches import Causes, causes_of
from sparsecheck.properties.diagnosis.one_hot import times_used
from sparsecheck.properties.diagnosis.pairs import Pairs
from sparsecheck.properties.diagnosis.study import JUNK, NAN, REUSED, STRIDED, VALUES, Study, grown
from sparsecheck.properties.faults import FAULTS, Cause
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.attention import Attention

STRIDES = Cause("strides", "strides are ignored or misread")
DEAD_MEMORY = FAULTS["loads-dead-memory"].cause
_TEXTS = {
    "stale": "something is kept from another call, whose values differ",
    "stray-read": "memory outside the selected keys is read, and reaches the result",
    "other-pads": "padding other than -1 is not treated as padding",
    "page-order": "pages are taken to lie in order: the block table is not followed",
    "page-place": "a key's page, or its place in the page, is worked out wrongly",
    "mask-reading": "the mask is read wrongly, although the same blocks as indices are not",
    "splits": "one split is right: the slots are divided, or the splits merged, wrongly",
    "left-padding": "right padding works: the place of a left-padded sequence's first key is wrong",
    "late-scale": "the scale is applied after the mask or the maximum, so a negative one flips it",
    "range-edge": "a key outside a row's range is taken for inside, or the reverse",
    "few-bits": "the errors are small: some value or sum is kept in too few bits",
    "narrow-sums": "the errors are small, and in dk or dv alone: their sums over queries or heads "
    "are kept in too few bits",
    "masked-exp": "exp is taken of masked or padded keys, and overflows",
    "finite-floor": "logits far below 0 are lost: the maximum's start or the mask's fill is finite",
    "falling": "a block far below the one before it breaks the softmax: the maximum is not running",
    "ceiling": "logits far above 0 are clipped or overflow, even within one block",
    "rising": "a block far above the one before it breaks the softmax: the maximum lags behind",
    "other-maximum": "exp overflows or underflows: the maximum that is subtracted is not the row's",
    "keyless-nan": "a row that sees no key gives NaN",
    "ordinary-nan": "ordinary values give NaN, as a wholly masked tile does by -inf - -inf",
    "lse-of-one-block": "the LSE is right for one block only: it is not made of the running "
    "maximum and sum",
    "lse-formula": "out is right, so the LSE's own formula or store is wrong",
    "padded-channels": "the keys are right: channels past D enter a product, or a row stride is "
    "padded",
}
_CAUSES = {name: Cause(name, text) for name, text in _TEXTS.items()}
_BY_STORAGE = {
    STRIDED: STRIDES,
    REUSED: _CAUSES["stale"],
    NAN: DEAD_MEMORY,
    JUNK: _CAUSES["stray-read"],
    needs.PAD: _CAUSES["other-pads"],
    needs.SHUFFLED_PAGES: _CAUSES["page-order"],
    needs.PAGED: _CAUSES["page-place"],
    needs.MASK: _CAUSES["mask-reading"],
    needs.SPLITS: _CAUSES["splits"],
    needs.LEFT_PADDED: _CAUSES["left-padding"],
}
_BY_ELIMINATION = {
    "out": "the keys and the LSE are right: the weights or their product with V are wrong",
    "out-lse": "the keys are right and the logits are not: q or K is read wrongly",
    "dq": "the keys, dk and dv are right: dq's own ds or its product with K is wrong",
    "dk": "the keys, dq and dv are right: dk's own ds or its product with q is wrong",
    "dv": "the keys, dq and dk are right: the product of p and dO is wrong",
    "dq-dk": "the keys and dv are right: ds is wrong",
    "dk-dv": "the keys and dq are right: the p of dk and dv is wrong",
    "dq-dk-dv": "the keys are right and all gradients are not: p or dO is wrong",
}


def reads_dead_memory(experiments: Experiments, recipe: Recipe) -> bool:
    """A stray read can look like any fault where the inputs are copied first, without margins."""
    for dtype in dict.fromkeys((recipe.dtype, "float16")):  # a fallback for bfloat16 copies too
        plain = replace(recipe, dtype=dtype).stored(strided=False, dead_memory="plain")
        poisoned = evidence_of(experiments.trial(plain.stored(dead_memory="nan")))
        if poisoned and not poisoned.is_finite() and experiments.fails(plain) is False:
            return True
    return False


def infer(experiments: Experiments, study: Study, doubted: Causes) -> Cause | None:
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
    if needs.NEGATIVE_SCALE in needed and (VALUES in needed or not is_finite):
        return _CAUSES["late-scale"]
    needs_range = VALUES in needed and not (is_imprecise or study.tamed.recipe.operator.has_ranges)
    if needs_range and needs.SCALE in needed and small and _product_overflows(small.case.attention):
        return FAULTS["product-in-half"].cause
    if needs_range and (cause := _by_range(experiments, study)):
        return cause
    if small and "logits" in small.got and small.misplaces_infinity("logits"):
        return _CAUSES["range-edge"]
    if small and not is_finite:
        return _by_nan(small, needed)
    for evidence in filter(None, (study.large, small)):
        known = (cause for cause in causes_of(evidence) if cause not in doubted)
        if evidence is study.large and not study.needs_extremes and (cause := next(known, None)):
            return cause
        if cause := _measured(experiments, evidence, needed):
            return cause
    return _by_precision(wrong) if is_imprecise else None


def _by_precision(failing: Iterable[str]) -> Cause:
    return _CAUSES["narrow-sums" if set(failing) <= {"dk", "dv"} else "few-bits"]


def _product_overflows(problem: Attention) -> bool:
    pairs = Pairs(problem)
    products = pairs.logits[pairs.due > 0] / problem.scale
    return bool((abs(products) > problem.precision.largest).any())


def _by_range(experiments: Experiments, study: Study) -> Cause | None:
    recipe, evidence = study.tamed.recipe, study.small
    if evidence and evidence.in_backward:
        return None if evidence.is_finite() else _CAUSES["masked-exp"]._replace(in_backward=True)
    ascending = grown(experiments, recipe).stored(order="ascending")
    low, rising, falling = (
        experiments.fails(replace(ascending, values=family))
        for family in ("negative", "rising", "falling")
    )
    if (low or recipe.values in ("very-negative", "bottomless")) and not rising:
        return _CAUSES["finite-floor"]
    if falling and not rising:
        return _CAUSES["falling"]
    if rising and not falling and needs.SEVERAL_BLOCKS not in study.needs:
        return _CAUSES["ceiling"]
    if rising and not falling:
        return _CAUSES["rising"]
    if rising or (evidence and not evidence.is_finite()):
        return _CAUSES["other-maximum"]
    return None


def _by_nan(evidence: Evidence, needed: list[str]) -> Cause:
    problem = evidence.case.problem
    has_empty_rows = isinstance(problem, Attention) and not Pairs(problem).due.any(axis=2).all()
    is_keyless = has_empty_rows and (needs.EMPTY_ROWS in needed or needs.UNEQUAL in needed)
    cause = _CAUSES["keyless-nan" if is_keyless else "ordinary-nan"]
    return cause._replace(in_backward=evidence.in_backward)


def _by_stage(evidence: Evidence, name: str) -> Cause | None:
    """Only a kernel that returns its first stage shows that the fault lies in a later one."""
    case = evidence.case
    text = HINTS[case.op].stage_causes.get(name) if case.results[0] in evidence.returned else None
    cause = Cause(f"stage-{name}", text) if text else None
    if name == "indices":
        return cause
    by_size = _CAUSES["few-bits"] if is_slight(evidence, name) else cause
    return plain_to_see(evidence, name) or by_size


def _measured(experiments: Experiments, evidence: Evidence, needed: list[str]) -> Cause | None:
    problem, failing = evidence.case.problem, evidence.failing
    if not evidence.is_finite() or problem.queries * problem.heads * problem.keys > MAX_PAIRS:
        return None
    name = "dv" if "dv" in failing else failing[0]  # dv depends on the least
    if type(problem) is not Attention or problem.sinks is not None:
        return _by_stage(evidence, name)
    if problem.v_in_k and evidence.in_backward:  # dkv is a sum, which reveals neither part
        return _by_stage(evidence, name)
    pairs = Pairs(problem)
    if cause := plain_to_see(evidence, name):
        return cause
    if name == "out" and (cause := misread_values(experiments, evidence)):
        return cause
    revealed = "out" if name == "lse" else name
    reading = times_used(experiments, evidence, pairs, revealed)
    cause = wrong_pairs(evidence, pairs, revealed, *reading) if reading else None
    if cause := cause or fitted_cause(evidence, pairs, name):
        return cause
    are_keys_right = reading is not None and bool((reading[0] == pairs.due).all())
    if is_slight(evidence, name):
        return _by_precision(failing)
    if name == "lse" and needs.SEVERAL_BLOCKS in needed:
        return _CAUSES["lse-of-one-block"]
    if name == "lse":
        return _CAUSES["lse-formula"]
    if are_keys_right and needs.ODD_DIM in needed:
        return _CAUSES["padded-channels"]
    is_complete = evidence.in_backward or "lse" in evidence.got
    text = _BY_ELIMINATION.get(wrong := "-".join(failing))
    return Cause(f"only-{wrong}", text) if text and are_keys_right and is_complete else None
