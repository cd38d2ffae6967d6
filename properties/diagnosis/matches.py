"""Find a rival convention or known fault that reproduces a wrong result. None is ever adopted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.evidence import Evidence, can_be_modelled, evidence_of
from sparsecheck.properties.fault_model import run_model
from sparsecheck.properties.faults import FAULTS, Fault
from sparsecheck.properties.faults.model import BY_SLOT, Walk
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.operators import HINTS
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import Result

UNWRITTEN = "the output is never written, or comes from uninitialised memory"
IN_BACKWARD = "in the backward, "
_PAIRS_IF_UNCLEAR = 100_000  # a faint error that needs more has built up, and no fault models that
_CONVENTIONS = (
    ("lse_base", "2", "LSE in base 2"),
    ("lse_base", "e", "a natural LSE"),
    ("alignment", "top-left", "causal mask aligned top-left"),
    ("alignment", "bottom-right", "causal mask aligned bottom-right"),
    ("non_causal", "skips-future-blocks", "future blocks skipped although not causal"),
    ("duplicates", "twice", "a repeated block counts twice"),
    ("duplicates", "once", "a repeated block counts once"),
    ("empty_lse", "0", "an empty row has an LSE of 0"),
    ("empty_lse", "inf", "an empty row has an LSE of inf"),
    ("empty_lse", "any", "an empty row has some other LSE"),
    ("empty_out", "nan", "an empty row is NaN"),
    ("float32_matmul", "tf32", "TF32 matrix products"),
    ("slashes", "literal", "a diagonal shows only its own keys, not its tiles"),
    ("slashes", "tiled", "a diagonal shows whole tiles"),
    ("out_of_range", "any", "logits outside a row's range are not -inf"),
)


def find_causes(trial: Trial) -> tuple[str, ...]:
    evidence = evidence_of(trial)
    return causes_of(evidence) if evidence else ()


def clear_causes(evidence: Evidence | None) -> tuple[str, ...]:
    return causes_of(evidence) if evidence and evidence.is_clear() else ()


def still_explain(evidence: Evidence | None, causes: Sequence[str]) -> tuple[str, ...]:
    """Those causes of one failure that reproduce another too."""
    suspects = [fault for fault in FAULTS.values() if any(fault.cause in c for c in causes)]
    found = causes_of(evidence, suspects) if evidence and causes else ()
    return tuple(cause for cause in causes if cause in found)


def would_fail(cause: str, passed: Iterable[Trial]) -> bool:
    """Whether a kernel with this fault would have failed one of the trials."""
    in_backward, words = cause.startswith(IN_BACKWARD), cause.removeprefix(IN_BACKWARD)
    suspects = [fault for fault in FAULTS.values() if fault.cause == words]

    def fails(trial: Trial) -> bool:
        case = build_case(trial.recipe)
        fault = next(_possible(suspects, case), None)
        if fault is None:
            return False
        truth = evaluate(case)
        for walk in _walks(fault, case):
            tensors = run_model(case, fault, walk=walk, backward_only=in_backward)
            result = Result({name: tensors[name] for name in trial.verdict.comparisons})
            if not any(c.failed for c in compare(case, result, truth).values()):
                return False
        return True

    small = (trial for trial in passed if can_be_modelled(trial.recipe))
    return bool(suspects) and any(map(fails, small))


def causes_of(evidence: Evidence, suspects: Iterable[Fault] = FAULTS.values()) -> tuple[str, ...]:
    if evidence.is_poison():
        return (UNWRITTEN,)
    case, in_backward = evidence.case, evidence.in_backward
    causes = list(dict(_conventions(case, evidence.result, in_backward)).values())
    is_worth_it = evidence.is_clear() or can_be_modelled(evidence.recipe, _PAIRS_IF_UNCLEAR)
    for fault in _possible(suspects, case) if is_worth_it else ():
        outputs = (
            run_model(case, fault, walk=walk, backward_only=in_backward)
            for walk in _walks(fault, case)
        )
        is_new = not any(fault.cause in cause for cause in causes)
        if is_new and any(map(evidence.is_reproduced_by, outputs)):
            causes.append(IN_BACKWARD * in_backward + fault.cause)
    return tuple(causes)


def _possible(faults: Iterable[Fault], case: Case) -> Iterator[Fault]:
    has_common = HINTS[case.op].has_common_faults
    return (fault for fault in faults if case.op in fault.ops or (has_common and not fault.ops))


def _walks(fault: Fault, case: Case) -> list[Walk]:
    tiles = [None, *(tile for tile in (32, 64) if tile < case.problem.block_size)]
    every = [Walk(ascending, tile) for tile in tiles for ascending in (False, True)]
    return every if fault.follows_order else [BY_SLOT]


def _conventions(case: Case, result: Result, in_backward: bool) -> Iterator[tuple[str, str]]:
    """Pairs of a key and a cause, the most specific last."""
    for key, value, text in reversed(_CONVENTIONS):
        if getattr(case.conventions, key) == value:
            continue
        rival = replace(case, conventions=case.conventions.override({key: value}))
        try:
            passes = not any(c.is_wrong for c in compare(rival, result).values())
        except InputError:  # under it, the case reads dead memory or repeats a block
            continue
        if passes:
            # A convention that the forward does not share cannot be intended.
            hint = f" (if intended: --convention {key}={value})"
            yield key, IN_BACKWARD + text if in_backward else text + hint
