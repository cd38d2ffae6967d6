"""Find another convention, or a known fault, that reproduces a wrong result. None is adopted."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.evidence import Evidence, can_be_modelled, evidence_of
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS, Cause, Fault
from sparsecheck.properties.faults.model import BY_SLOT, Walk
from sparsecheck.properties.faults.registry import traits_of
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import Result

Causes = tuple[Cause, ...]
UNWRITTEN = Cause("unwritten", "the output is never written, or comes from uninitialised memory")
_PAIRS_IF_UNCLEAR = 100_000  # a faint error that needs more has built up, and no fault models that
_CONVENTIONS = (
    ("lse_base", "2", FAULTS["lse-in-base-two"].cause),
    ("lse_base", "e", Cause("natural-lse", "a natural LSE")),
    ("alignment", "top-left", Cause("aligned-top-left", "causal mask aligned top-left")),
    (
        "alignment",
        "bottom-right",
        Cause("aligned-bottom-right", "causal mask aligned bottom-right"),
    ),
    (
        "non_causal",
        "skips-future-blocks",
        Cause("skips-future-blocks", "future blocks skipped although not causal"),
    ),
    ("duplicates", "twice", FAULTS["repeats-count-twice"].cause),
    ("duplicates", "once", Cause("repeated-block-once", "a repeated block counts once")),
    ("empty_lse", "0", FAULTS["empty-lse-is-zero"].cause),
    ("empty_lse", "inf", Cause("empty-lse-is-inf", "an empty row has an LSE of inf")),
    ("empty_lse", "any", Cause("empty-lse-is-other", "an empty row has some other LSE")),
    ("empty_out", "nan", FAULTS["empty-row-is-nan"].cause),
    ("float32_matmul", "tf32", Cause("tf32", "TF32 matrix products")),
    ("alibi_zero", "first-key", Cause("alibi-from-first-key", "ALiBi adds slope × j")),
    ("alibi_zero", "first-query", Cause("alibi-from-first-query", "ALiBi is 0 at the first query")),
    (
        "fp8_scale",
        "power-of-two",
        Cause("rounded-scales", "scales are rounded up to a power of two"),
    ),
    ("fp8_scale", "exact", Cause("exact-scales", "scales are not rounded to a power of two")),
    ("slashes", "literal", FAULTS["literal-diagonals"].cause),
    ("slashes", "tiled", Cause("tiled-diagonals", "a diagonal shows whole tiles")),
    ("out_of_range", "any", Cause("range-unfilled", "logits outside a row's range are not -inf")),
)


def find_causes(trial: Trial) -> Causes:
    evidence = evidence_of(trial)
    return causes_of(evidence) if evidence else ()


def clear_causes(evidence: Evidence | None) -> Causes:
    return causes_of(evidence) if evidence and evidence.is_clear() else ()


def still_explain(evidence: Evidence | None, causes: Causes) -> Causes:
    """Those causes of one failure that reproduce another too."""
    ids = {cause.id for cause in causes}
    suspects = [fault for fault in FAULTS.values() if fault.cause.id in ids]
    found = causes_of(evidence, suspects) if evidence and causes else ()
    return tuple(cause for cause in causes if cause in found)


def would_fail(cause: Cause, passed: Iterable[Trial]) -> bool:
    """Whether a kernel with this fault would have failed one of the trials."""
    suspects = [f for f in FAULTS.values() if f.cause.id == cause.id and not cause.advice]

    def fails(trial: Trial) -> bool:
        case = build_case(trial.recipe)
        fault = next((f for f in suspects if traits_of(case).issuperset(f.needs)), None)
        if fault is None:
            return False
        truth = evaluate(case)
        for walk in _walks(fault, case):
            tensors = run_model(case, fault, walk=walk, backward_only=cause.in_backward)
            result = Result({name: tensors[name] for name in trial.verdict.comparisons})
            if not any(c.failed for c in compare(case, result, truth).values()):
                return False
        return True

    small = (trial for trial in passed if can_be_modelled(trial.recipe))
    return bool(suspects) and any(map(fails, small))


def causes_of(evidence: Evidence, suspects: Iterable[Fault] = FAULTS.values()) -> Causes:
    if evidence.is_poison():
        return (UNWRITTEN,)
    case, in_backward = evidence.case, evidence.in_backward
    causes = list(dict(_conventions(case, evidence.result, in_backward)).values())
    is_worth_it = evidence.is_clear() or can_be_modelled(evidence.recipe, _PAIRS_IF_UNCLEAR)
    traits = traits_of(case)
    for fault in (fault for fault in suspects if is_worth_it and traits.issuperset(fault.needs)):
        outputs = (
            run_model(case, fault, walk=walk, backward_only=in_backward)
            for walk in _walks(fault, case)
        )
        is_new = all(cause.id != fault.cause.id for cause in causes)
        if is_new and any(map(evidence.is_reproduced_by, outputs)):
            causes.append(fault.cause._replace(in_backward=in_backward))
    return tuple(causes)


def _walks(fault: Fault, case: Case) -> list[Walk]:
    tiles = [None, *(tile for tile in (32, 64) if tile < case.problem.block_size)]
    every = [Walk(ascending, tile) for tile in tiles for ascending in (False, True)]
    return every if fault.follows_order else [BY_SLOT]


def _conventions(case: Case, result: Result, in_backward: bool) -> Iterator[tuple[str, Cause]]:
    """Pairs of a key and a cause, the most specific last."""
    for key, value, cause in reversed(_CONVENTIONS):
        if getattr(case.conventions, key) == value:
            continue
        other = replace(case, conventions=case.conventions.override({key: value}))
        try:
            passes = not any(c.is_wrong for c in compare(other, result).values())
        except InputError:  # under it, the case reads dead memory or repeats a block
            continue
        if passes:
            # A convention that the forward does not share cannot be intended.
            advice = "" if in_backward else f"if intended: --convention {key}={value}"
            yield key, cause._replace(in_backward=in_backward, advice=advice)
