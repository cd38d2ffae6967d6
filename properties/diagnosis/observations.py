"""What a kernel did on one case, and the tensors in which that contradicts a suspect."""

from collections.abc import Hashable
from functools import cached_property
from typing import Self

import numpy as np

from sparsecheck.properties.diagnosis.allowances import (
    WITH_AN_EDGE,
    past_the_edge,
    with_side_effects,
)
from sparsecheck.properties.diagnosis.evidence import (
    Evidence,
    can_be_modelled,
    evidence_of,
)
from sparsecheck.properties.diagnosis.predictions import Predictions
from sparsecheck.properties.diagnosis.signatures import NO_EFFECT
from sparsecheck.properties.diagnosis.suspects import Suspect
from sparsecheck.properties.faults.parts import PARTS
from sparsecheck.properties.faults.run import Tensors
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.verdict import Status


class Observation:
    """`evidence` is None where the kernel passed."""

    def __init__(
        self, predictions: Predictions, evidence: Evidence | None, judged: list[str]
    ) -> None:
        self.predictions, self.evidence = predictions, evidence
        self.is_finite = evidence is None or evidence.is_finite()
        self._judged = [name for name in predictions.names if name in judged]
        self.wrong = frozenset(evidence.failing if evidence else ())
        # A fault's model may leave out what follows from a wrong result, such as the LSE.
        is_forward = evidence and not evidence.in_backward
        self.owed = frozenset(evidence.failing[:1]) if evidence and is_forward else self.wrong
        self._cleared = _cleared_parts(evidence) if evidence and is_forward else set()
        self.is_lenient = False
        self._contradicted: dict[Hashable, frozenset[str]] = {}
        self._reproducing: dict[Hashable, bool] = {}
        self._failing_wherever: dict[Hashable, bool] = {}

    @classmethod
    def of_failure(cls, evidence: Evidence) -> Self:
        results, passing = evidence.case.results, evidence.passing
        if "indices" in results and not evidence.in_backward:  # later stages follow a wrong one
            passing = [
                name for name in results[: results.index(evidence.failing[0])] if name in passing
            ]
        is_chosen_well = "indices" in passing and "indices" in evidence.result.tensors
        chosen = evidence.result.tensors["indices"].astype(np.int64) if is_chosen_well else None
        return cls(Predictions(evidence.case, chosen), evidence, [*passing, *evidence.failing])

    @classmethod
    def of(cls, trial: Trial, in_backward: bool) -> Self | None:
        """None if the trial says nothing of a fault in that pass."""
        if evidence := evidence_of(trial):
            return cls.of_failure(evidence) if evidence.in_backward == in_backward else None
        if trial.verdict.status is not Status.PASS or not can_be_modelled(trial.recipe):
            return None
        if in_backward and trial.recipe.grad_values is None:
            return None
        case = build_case(trial.recipe)
        predictions = Predictions(case if in_backward else case.forward_only())
        return cls(predictions, None, list(trial.verdict.comparisons))

    @cached_property
    def lenient(self) -> "Observation":
        """The same, but a suspect owes no account of a fault's side effects."""
        other = Observation(self.predictions, self.evidence, self._judged)
        other.is_lenient = True
        return other

    def contradicts(self, suspect: Suspect) -> frozenset[str]:
        return self._contradicted[self._heard(suspect)]

    def is_reproduced_by(self, suspect: Suspect) -> bool:
        if suspect.fault.stage in self._cleared:
            return False
        signature = self.predictions.signature(suspect)
        return signature != NO_EFFECT and self._reproducing[self._heard(suspect, signature)]

    def is_closely_explained_by(self, suspect: Suspect) -> bool:
        if self.evidence is None or (predicted := self.predictions.of(suspect)) is None:
            return False
        shown = self.as_declared(predicted)
        return self.evidence.leaves_at_most(1 / 10, {name: shown[name] for name in self.owed})

    def fails_wherever(self, suspect: Suspect, names: frozenset[str]) -> bool:
        """Whether the kernel is wrong in each row of those tensors in which the suspect is."""
        key = self.predictions.signature(suspect), names
        if key not in self._failing_wherever:
            self._failing_wherever[key] = self._fails_in_rows(self.predictions.of(suspect), names)
        return self._failing_wherever[key]

    def _fails_in_rows(self, predicted: Tensors | None, names: frozenset[str]) -> bool:
        if self.evidence is None or predicted is None:
            return False
        for name in names.intersection(self._judged):
            rows = self.predictions.clear_errors(name, predicted).any(axis=-1)
            wrong = self.evidence.wrong[name].any(axis=-1) if name in self.wrong else np.False_
            if (rows & ~wrong).any():
                return False
        return True

    def has_the_nans_of(self, suspect: Suspect) -> bool:
        """A row that a fault empties agrees with NaN, but does not predict it."""
        predicted = self.predictions.of(suspect)
        if self.evidence is None or predicted is None:
            return False
        name = self.evidence.failing[0]
        got, wrong = self.evidence.got[name], self.evidence.wrong[name]
        return bool((np.isfinite(predicted[name]) == np.isfinite(got))[wrong].mean() > 0.5)

    def _heard(self, suspect: Suspect, signature: Hashable = None) -> Hashable:
        signature = signature or self.predictions.signature(suspect)
        if signature not in self._contradicted:
            is_idle = signature == NO_EFFECT
            predicted = self.predictions.right if is_idle else self.predictions.of(suspect)
            contradicted, reproduces = frozenset(self._judged), False
            if predicted is not None:
                if suspect.cause.id in WITH_AN_EDGE and not is_idle:
                    predicted = self._past_the_edge(suspect, predicted)
                contradicted, reproduces = self._compare(predicted)
            self._contradicted[signature], self._reproducing[signature] = contradicted, reproduces
        return signature

    def _past_the_edge(self, suspect: Suspect, predicted: Tensors) -> Tensors:
        right = self.predictions.right
        results = right | (self.evidence.got if self.evidence else {})
        got = {name: results[name] for name in self._judged if name != "indices"}
        nearby = (each.of(suspect) or right for each in self.predictions.nearby)
        return past_the_edge(got, predicted, right, nearby)

    def _compare(self, predicted: Tensors) -> tuple[frozenset[str], bool]:
        evidence, predictions = self.evidence, self.predictions
        shown, telling = self.as_declared(predicted), set(self.owed)
        if evidence and self.is_lenient:
            shown, telling = with_side_effects(evidence, shown)

        def agrees(name: str) -> bool:
            if evidence and name in self.wrong:
                return evidence.agrees(name, shown)
            return not predictions.clear_errors(name, predicted).any()

        contradicted = frozenset(name for name in self._judged if not agrees(name))
        if evidence is None or contradicted & self.owed or not telling & self.owed:
            return contradicted, False
        return contradicted, evidence.explains_enough({name: shown[name] for name in self.owed})

    def as_declared(self, predicted: Tensors) -> Tensors:
        """Where a fault has no effect, it predicts whatever the pass rule expects."""
        right, expected = self.predictions.right, self.evidence.expected if self.evidence else {}
        return predicted | {
            name: np.where(predicted[name] == right[name], expected[name], predicted[name])
            for name in expected.keys() - {"indices"}
        }


def _cleared_parts(evidence: Evidence) -> set[str]:
    """Those that return a result of their own, which is not the first wrong one."""
    others = evidence.returned - {"out", evidence.failing[0]}
    return {name for name, part in PARTS.items() if part.result in others}
