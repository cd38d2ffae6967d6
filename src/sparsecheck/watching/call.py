"""What one call was given and gave, apart from the model, and the verdict on it."""

from dataclasses import replace
from typing import Any, NamedTuple

from sparsecheck.oracle.visibility import rows_without_keys
from sparsecheck.run.assertion import verdict_on
from sparsecheck.spec.arrays import copy_floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import SampleSize, Status, Verdict
from sparsecheck.watching.autocast import as_computed
from sparsecheck.watching.dialects import Arguments
from sparsecheck.watching.masks import features_of
from sparsecheck.watching.parts import Part

_FROM_NOTHING = "the gradients, since a row that sees no key has an out and a dO that are not 0"


class Reading(NamedTuple):
    """How a call's arguments become a case."""

    op: str
    conventions: Conventions
    knobs: dict[str, Any]
    learns_bias: bool

    def case_of(self, given: Arguments) -> Case:
        if "bias" in given:
            mask = given.pop("bias")
            given |= features_of(mask, given["q"], given["k"], is_learnt=self.learns_bias)
        for name in ("q", "k", "v") if "cache_seqlens" not in given else ("q",):
            if name in given and not given[name].float().isfinite().all():
                raise InputError(f"{name} is not finite")
        return replace(Case.of(self.op, conventions=self.conventions, **given), knobs=self.knobs)


class Judgement(NamedTuple):
    case: Case
    verdict: Verdict
    left_out: list[str]  # why some gradients are not judged


class Call(NamedTuple):
    reading: Reading
    given: Arguments
    case: Case | None  # in place of `given`, for a call with a cache
    results: Arguments
    flows: Arguments  # the gradients that reached its results
    ways: list[Arguments]  # to read those that it gave
    part: Part
    most_pairs: int | None
    left_out: list[str]

    def judged(self) -> Judgement:
        """Most calls can be read in one way. Otherwise a call is right if any reading is."""
        others = as_computed(self.given, self.results.get("out"))
        case = self.case or self.reading.case_of(next(others) | self.flows)
        verdict = self._best(case)
        if verdict.status is not Status.PASS and self._differentiates_nothing(case):
            left_out = [*self.left_out, _FROM_NOTHING]
            return self._replace(flows={}, ways=[{}], left_out=left_out).judged()
        for given in others if verdict.status is not Status.PASS and not self.case else ():
            other = self.reading.case_of(given | self.flows).having(dtype=case.problem.dtype)
            if (again := self._best(other)).status is Status.PASS:
                verdict = again
                break
        if self.part.cut:
            rows = verdict.sampled.rows if verdict.sampled else self.part.rows
            verdict = replace(verdict, sampled=SampleSize(rows, self.part.all_rows))
        return Judgement(case, verdict, self.left_out)

    def _best(self, case: Case) -> Verdict:
        verdicts = []
        for gradients in self.ways:
            verdicts.append(verdict_on(case, self.results | gradients, max_pairs=self.most_pairs))
            if verdicts[-1].status is Status.PASS:
                break
        return min(verdicts, key=_badness)

    def _differentiates_nothing(self, case: Case) -> bool:
        """Where out may be anything, so may what its gradient adds to every key's."""
        if not (
            case.has_gradients and case.operator.attends and case.conventions.empty_out == "any"
        ):
            return False
        problem = case.attention
        if problem.grad_out is None or not (empty := rows_without_keys(problem)).any():
            return False
        out = copy_floats("out", self.results["out"]).reshape(problem.grad_out.shape)
        return bool((out[empty].any(axis=1) & problem.grad_out[empty].any(axis=1)).any())


def _badness(verdict: Verdict) -> tuple[int, float]:
    found = verdict.comparisons.values()
    return sum(each.is_wrong for each in found), max(each.share for each in found)
