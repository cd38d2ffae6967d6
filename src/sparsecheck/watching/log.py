"""One process's output folder: a result for each judged call, and a case for each wrong layer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed

from sparsecheck.files.case_file import Origin
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.key import format_options
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.stored_tensors import recipe_describing, recipe_holding
from sparsecheck.reports.writing import report_on_run
from sparsecheck.run.folders import rank_folder
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.runs import begin_run, end_run, now
from sparsecheck.run.watched import Watched
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import CONVENTION_CHOICES, Conventions
from sparsecheck.spec.verdict import Status, Verdict

MOST_SAVED = 8  # case files; each holds activations, and a fault may be in every layer


@dataclass
class WrongCall:
    """The first of one module with one symptom."""

    origin: Origin
    symptom: str
    detail: str
    case_file: Path | None = None
    calls: int = 0


class Log:
    def __init__(self, ref: KernelRef, assumed: Conventions, out: Path, started: str) -> None:
        """`assumed` are the conventions of the preset. `started` names a command's run, if any."""
        rank, ranks = _rank_and_ranks()
        self.watched = Watched(os.urandom(4).hex(), rank, ranks)
        self.wrong: dict[tuple[str, str], WrongCall] = {}
        self.out = rank_folder(out, rank).absolute()  # the program may change its folder
        self._ref, self._assumed, self._started = ref, assumed, started or now()
        self._owns_the_run = not started or rank is not None
        if self._owns_the_run:
            begin_run(self.out, self._started)
        self._folder = OutputFolder(self.out, 0, self._started, earlier_cases={})
        self._folder.record_watched(ref, self.watched)  # in case the process is killed

    def add(self, case: Case, verdict: Verdict, origin: Origin) -> None:
        """A wrong call is noted first, so that it counts even if the disk is full."""
        first = self._if_first(verdict, origin) if verdict.status is not Status.PASS else None
        self.watched.judged += 1
        self.watched.in_part += bool(verdict.sampled)
        trial = Trial(replace(recipe_describing(case), tensors=str(origin)), verdict)
        self._folder.record(self._ref, trial, origin=origin)
        if first and len(self.wrong) <= MOST_SAVED:
            ref, trial = self._replaying(case), replace(trial, recipe=recipe_holding(case))
            first.case_file = self._folder.save_case(ref, trial, origin)
            self._folder.record_finding(ref, Finding(trial, first.case_file), origin=origin)

    def _if_first(self, verdict: Verdict, origin: Origin) -> WrongCall | None:
        symptom = Trial(Recipe(), verdict).symptom
        first = WrongCall(origin, symptom, verdict.detail)
        call = self.wrong.setdefault((origin.module, symptom), first)
        call.calls += 1
        return first if call is first else None

    def close(self, how: str) -> None:
        """The page gets no plots, since those take seconds."""
        self.watched.is_finished = True
        if not self.watched.judged:
            self._folder.record_gap(self._ref, next(iter(self.watched.not_judged), "no call"))
        self._folder.record_watched(self._ref, self.watched)
        if self._owns_the_run:
            end_run(self.out, self._started, how)
            report_on_run(self.out, self._started, has_plots=False)

    def _replaying(self, case: Case) -> KernelRef:
        """With what the call had, and the preset does not assume."""
        own = {name: getattr(case.conventions, name) for name in CONVENTION_CHOICES}
        changed = {name: x for name, x in own.items() if x != getattr(self._assumed, name)}
        domain = {f"knob.{name}": format_options((x,)) for name, x in case.knobs.items()}
        domain |= {"dtype": "float32"} if case.problem.dtype == "float32" else {}
        return replace(self._ref, domain=domain, conventions=changed)


def _rank_and_ranks() -> tuple[int | None, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (None, 1)
