"""Which causes reproduce one wrong result. Many do so by chance: `proof` finds out which."""

from collections.abc import Iterable

from sparsecheck.properties.diagnosis.evidence import Evidence, can_be_modelled, evidence_of
from sparsecheck.properties.diagnosis.lineup import Lineup
from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.suspects import (
    FITTED_IDS,
    LENIENT_CONVENTIONS,
    advised,
    common_suspects,
    every_suspect,
    fitted,
    suspects_for,
    under,
)
from sparsecheck.properties.faults import Cause
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.properties.search.trial import Trial

Causes = tuple[Cause, ...]
UNWRITTEN = Cause("unwritten", "the output is never written, or comes from uninitialised memory")
_PAIRS_IF_UNCLEAR = 100_000  # a faint error that needs more has built up, and no fault models that


def cause_texts() -> dict[str, str]:
    """Every id that a match can have, with the words of one cause that has it."""
    suspects = *every_suspect(), *(fitted(cause_id, 3) for cause_id in FITTED_IDS)
    modelled = (suspect.fault.cause for suspect in suspects)
    causes: Iterable[Cause] = [*modelled, *(cause for *_, cause in LENIENT_CONVENTIONS), UNWRITTEN]
    texts: dict[str, str] = {}
    for cause in causes:
        texts.setdefault(cause.id, cause.text)
    return texts


def find_causes(trial: Trial) -> Causes:
    """The common causes that reproduce this one trial. Being untested, they are not shown."""
    evidence = evidence_of(trial)
    return causes_of(evidence) if evidence else ()


def clear_causes(evidence: Evidence | None) -> Causes:
    return causes_of(evidence) if evidence and evidence.is_clear() else ()


def causes_of(evidence: Evidence) -> Causes:
    if evidence.is_poison() or not is_worth_modelling(evidence):
        return plain_causes(evidence)
    lineup = Lineup(Observation.of_failure(evidence), common_suspects())
    return lineup.causes(lineup.suspects) or plain_causes(evidence)


def still_explain(evidence: Evidence | None, causes: Causes) -> Causes:
    """Those causes of one failure that reproduce another too. No kernel is launched."""
    if evidence is None or not causes:
        return ()
    seen, plain = Observation.of_failure(evidence), plain_causes(evidence)

    def explains(cause: Cause) -> bool:
        if cause in plain or evidence.is_poison() or cause.in_backward != evidence.in_backward:
            return cause in plain
        may_strike = not cause.only or not cause.in_backward or seen.owed <= set(cause.only)
        return may_strike and any(map(seen.is_reproduced_by, suspects_for(cause)))

    return tuple(filter(explains, causes))


def leave_alone(evidence: Evidence, causes: Causes) -> bool:
    """Whether a kernel with any of these faults would be right in that case."""
    predictions = Observation.of_failure(evidence).predictions
    predicted = (predictions.of(suspect) for cause in causes for suspect in suspects_for(cause))
    return all(each is not None and predictions.is_right(each) for each in predicted)


def is_worth_modelling(evidence: Evidence) -> bool:
    return evidence.is_clear() or can_be_modelled(evidence.recipe, _PAIRS_IF_UNCLEAR)


def plain_causes(evidence: Evidence) -> Causes:
    """Those that predict no values, and so need no model."""
    if evidence.is_poison():
        return (UNWRITTEN,)
    case, causes = evidence.case, []
    for key, value, cause in LENIENT_CONVENTIONS:
        other = under(key, value, case)
        is_due = {"empty_lse": "lse", "out_of_range": "logits"}.get(key) in evidence.failing
        has_products = case.problem.dtype == "float32" and case.op != "merge"
        if other is case or not (is_due or has_products):
            continue
        if not any(c.is_wrong for c in compare(other, evidence.result).values()):
            in_backward = cause._replace(in_backward=True)
            causes.append(in_backward if evidence.in_backward else advised(key, value, cause))
    return tuple(causes)
