"""A worker on the CPU, in which a kernel is launched with or without an edit."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from sparsecheck.impls.emulation.provenance import INTERPRETER
from sparsecheck.oracle import Truth
from sparsecheck.properties.judge.pass_rule import judge
from sparsecheck.properties.search.posing import Posed
from sparsecheck.recipes.kernel import ONCE, KernelRef, Launch, Repeats
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.repairs import errands
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.errands import Attempt
from sparsecheck.run.repairs.ranking import Candidate
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.run.workers.process import WorkerLostError
from sparsecheck.spec.case import Case
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.verdict import Backend, Result, Status

LONGEST_LAUNCH = 10.0  # seconds
_GRACE = 30.0  # for a first launch's imports, and for a busy machine


@dataclass(frozen=True)
class Witness:
    """A case, and what the unedited kernel does on it in the interpreter."""

    recipe: Recipe
    case: Case
    truth: Truth
    seconds: float
    results: frozenset[str]
    passes: bool

    @property
    def allowance(self) -> float:
        """The seconds that an edited launch may take."""
        return 3 * self.seconds + 0.25


class Bench:
    def __init__(self, ref: KernelRef) -> None:
        self._sandbox, self._ref = Sandbox("cpu"), ref
        self.capabilities = self._sandbox.runner(ref).capabilities

    def close(self) -> None:
        self._sandbox.close()

    def attempt(
        self,
        case: Case,
        edit: Edit | None,
        seconds: float = LONGEST_LAUNCH,
        repeats: Repeats = ONCE,
        *,
        is_traced: bool = False,
    ) -> Attempt:
        errand = functools.partial(errands.attempt, case, repeats, edit, seconds, is_traced)
        try:
            return self._sandbox.run(self._ref, errand, seconds + _GRACE)
        except WorkerLostError as lost:
            return Attempt(Launch(lost.status, Backend("cpu"), lost.detail), math.inf)

    def witness(self, recipe: Recipe, rounding: str) -> Witness | None:
        """None if the kernel is not in Triton, or if it neither passes nor is wrong."""
        posed = Posed(recipe)
        launch, seconds, _ = self.attempt(posed.case, None)
        if launch.backend.emulator != INTERPRETER:
            return None
        results = frozenset(launch.outcome.tensors if isinstance(launch.outcome, Result) else ())
        truth = posed.truth(Rounding.parse(rounding), results or posed.case.results)
        if (status := judge(posed.case, launch, truth).status) not in (Status.PASS, Status.WRONG):
            return None
        return Witness(recipe, posed.case, truth, seconds, results, status is Status.PASS)

    def passes(self, edit: Edit, witness: Witness) -> bool:
        launch = self.attempt(witness.case, edit, witness.allowance).launch
        is_whole = isinstance(launch.outcome, Result) and witness.results <= {
            *launch.outcome.tensors
        }
        return is_whole and judge(witness.case, launch, witness.truth).status is Status.PASS

    def candidates(self, witnesses: Sequence[Witness]) -> list[Candidate]:
        """The first witness must fail."""
        failing = [witness.case for witness in witnesses if not witness.passes]
        passing = [witness.case for witness in witnesses if witness.passes]
        errand = functools.partial(errands.candidates, failing, passing)
        return self._sandbox.run(self._ref, errand, 3 * _GRACE)


@dataclass(eq=False)
class EditedRunner:
    """The `Runner` of a kernel with one edit, or with none."""

    bench: Bench
    edit: Edit | None
    device = "cpu"

    def __post_init__(self) -> None:
        self.capabilities = self.bench.capabilities

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        return self.bench.attempt(case, self.edit, repeats=repeats).launch
