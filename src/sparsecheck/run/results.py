"""The output folder: `results.jsonl` and `findings.jsonl`, appended as a run goes, and `cases/`."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sparsecheck.files.case_file import Origin, SavedCase, format_case, parse_case
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.diagnosis.pictures import error_map
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run.environment import describe_environment
from sparsecheck.run.folders import (
    FINDINGS,
    RESULTS,
    RUNS,
    append_line,
    end_cut_line,
    read_case_files,
    unwritable,
    write_whole,
)
from sparsecheck.run.runs import now, run_line
from sparsecheck.run.watched import Watched
from sparsecheck.spec.coverage import Coverage
from sparsecheck.spec.verdict import Status

VERSION = 1  # of both files
_COPIED = "launches", "deviating", "most_keys", "logit_range", "triggers", "rounding"


class OutputFolder:
    """Only ever adds to the folder, so an earlier run's findings stay. Processes may share one."""

    def __init__(
        self,
        path: Path,
        seed: int,
        started: str | None = None,
        earlier_cases: Mapping[str, bytes] | None = None,
    ) -> None:
        self.path, self.cases = path, path / "cases"
        self.started = started or now()
        self._run = {"started": self.started, "seed": seed, "environment": describe_environment()}
        self._prepare()
        self._earlier_cases = read_case_files(path) if earlier_cases is None else earlier_cases

    def record(
        self,
        ref: KernelRef,
        trial: Trial,
        *,
        of_a_check: bool = False,
        origin: Origin | None = None,
    ) -> None:
        """The results of a check pass only together with its coverage."""
        verdict, stored = trial.verdict, trial.recipe.tensors
        details = {
            "symptom": None if verdict.status is Status.PASS else trial.symptom,
            "backend": asdict(verdict.backend),
            "recipe": asdict(replace(trial.recipe, tensors=stored and "stored")),
            "stored": stored and hashlib.sha256(stored.encode()).hexdigest()[:16],
            "relation": trial.relation,
            "of_a_check": of_a_check,
            **{name: getattr(verdict, name) for name in _COPIED},
            "sampled": verdict.sampled and asdict(verdict.sampled),
            "tensors": {name: asdict(found) for name, found in verdict.comparisons.items()},
            **({"origin": asdict(origin)} if origin else {}),
        }
        self._record(replace(ref, op=trial.recipe.op), verdict.status, verdict.detail, details)

    def record_finding(
        self,
        ref: KernelRef,
        finding: Finding,
        found: Trial | None = None,
        origin: Origin | None = None,
    ) -> None:
        """`found` is the failure before it was shrunk, which shows a pattern better."""
        trial, diagnosis = finding.trial, finding.diagnosis
        shown = {"the case to replay": trial}
        if found and found.recipe != trial.recipe:
            shown = {"the case as first found": found, **shown}
        maps = ((words, error_map(one)) for words, one in shown.items())
        line = {
            "symptom": trial.symptom,
            "fault": finding.fault,
            "case": describe_recipe(trial.recipe),
            "ran_on": str(trial.verdict.backend),
            "sampled": trial.verdict.sampled and asdict(trial.verdict.sampled),
            "detail": trial.verdict.detail,
            "rounding": trial.verdict.rounding,
            "case_file": finding.case_file.name,
            "script": finding.script and finding.script.name,
            "where": finding.where,
            "pattern": diagnosis.pattern,
            "probe": diagnosis.keys,
            "causes": [*map(str, diagnosis.matches)],
            "cause_ids": [cause.id for cause in diagnosis.matches],
            "needs": diagnosis.needs,
            "measured": diagnosis.measured,
            "suggests": str(diagnosis.inferred or ""),
            "known": finding.excuse or None,
            "unlisted": finding.unlisted,
            "error_maps": [
                asdict(m) | {"title": f"{m.title} in {words}"} for words, m in maps if m
            ],
            "mask": diagnosis.mask and asdict(diagnosis.mask),
            **({"origin": asdict(origin)} if origin else {}),
        }
        self._add(FINDINGS, replace(ref, op=trial.recipe.op), line)

    def record_symptoms(self, ref: KernelRef, finding: Finding) -> None:
        """Those that came after the finding's own line, and may change whether it is known."""
        names = {"kernel": ref.name, "op": finding.trial.recipe.op}
        names["case_file"] = finding.case_file.name
        state = {"also": finding.symptoms[1:], "where": finding.where_else, "known": finding.excuse}
        line = run_line(self.started, "merged", **names, **state, unlisted=finding.unlisted)
        self.append(RUNS, line)

    def record_coverage(self, ref: KernelRef, coverage: Coverage) -> None:
        """It replaces what was recorded earlier for that share of that plan."""
        details = {"kernel": ref.name, "op": _op_of(ref), "coverage": asdict(coverage)}
        self.append(RUNS, run_line(self.started, "covered", **details))

    def record_watched(self, ref: KernelRef, watched: Watched) -> None:
        """It replaces what that process recorded earlier."""
        details = {"kernel": ref.name, "op": _op_of(ref), "watched": vars(watched)}
        self.append(RUNS, run_line(self.started, "watched", **details))

    def record_gap(self, ref: KernelRef, reason: str) -> None:
        self._record(ref, Status.NOT_RUN, reason, {"backend": None, "recipe": None, "tensors": {}})

    def save_case(self, ref: KernelRef, trial: Trial, origin: Origin | None = None) -> Path:
        how = trial.symptom, trial.verdict.launches, trial.relation
        text = format_case(SavedCase(ref, trial.recipe, *how, origin))
        label = re.sub(
            r"[^a-z0-9]+", "-", f"{ref.label.rpartition(':')[2]} {trial.symptom}".lower()
        )
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        return self.write(f"{label.strip('-')[:60]}-{digest}.json", text)

    def write(self, name: str, text: str) -> Path:
        """A file in cases/, whole or not at all."""
        return write_whole(self.cases / name, text)

    def read(self, case_file: Path) -> str:
        return case_file.read_text(encoding="utf-8")

    def discard(self, case_file: Path) -> None:
        if case_file.name not in self._earlier_cases:
            case_file.unlink(missing_ok=True)

    def saved_cases(self, ref: KernelRef) -> Iterator[SavedCase]:
        """What earlier runs saved for this kernel. A file that cannot be read is an error."""
        every = (parse_case(raw, self.cases / name) for name, raw in self._earlier_cases.items())
        return (saved for saved in every if saved.kernel.name == ref.name)

    def append(self, name: str, line: str) -> None:
        append_line(self.path / name, line)

    def _record(self, ref: KernelRef, status: Status, detail: str, rest: dict[str, Any]) -> None:
        self._add(RESULTS, ref, {"verdict": status, "detail": detail, **rest})

    def _add(self, name: str, ref: KernelRef, body: dict[str, Any]) -> None:
        line = {"version": VERSION, "kernel": ref.name, "op": _op_of(ref), **body, "run": self._run}
        self.append(name, json.dumps(_spelled_out(line), allow_nan=False))

    def _prepare(self) -> None:
        try:
            self.cases.mkdir(parents=True, exist_ok=True)
            end_cut_line(self.path / RESULTS)
            if (self.path / FINDINGS).exists():
                end_cut_line(self.path / FINDINGS)
        except OSError as error:
            raise unwritable(self.path, error) from None


def _op_of(ref: KernelRef) -> str:
    return ref.op or PRESETS.get(ref.like or "", PRESETS["nsa"]).op  # if it did not load


def _spelled_out(value: Any) -> Any:
    """JSON has no inf or nan, so they become text."""
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
