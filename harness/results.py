"""The output folder: `results.jsonl`, appended as a run goes, and `cases/`."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sparsecheck.folders import RESULTS, read_case_files, unwritable
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.case_file import SavedCase, format_case, parse_case
from sparsecheck.spec.kernel import KernelRef
from sparsecheck.spec.verdict import Status

VERSION = 1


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
        self.started = started or datetime.now(UTC).isoformat(timespec="milliseconds")
        self._run = {"started": self.started, "seed": seed}
        self._prepare()
        self._earlier_cases = read_case_files(path) if earlier_cases is None else earlier_cases

    def record(self, ref: KernelRef, trial: Trial) -> None:
        verdict = trial.verdict
        tensors = {
            name: {key: _json_number(value) for key, value in asdict(comparison).items()}
            for name, comparison in verdict.comparisons.items()
        }
        recipe = asdict(trial.recipe) | {"tensors": trial.recipe.tensors and "stored"}
        details: dict[str, Any] = {
            "backend": asdict(verdict.backend),
            "recipe": recipe,
            "relation": trial.relation,
        }
        details |= {"launches": verdict.launches, "deviating": verdict.deviating}
        self._record(ref, verdict.status, verdict.detail, {**details, "tensors": tensors})

    def record_gap(self, ref: KernelRef, reason: str) -> None:
        self._record(ref, Status.NOT_RUN, reason, {"backend": None, "recipe": None, "tensors": {}})

    def save_case(self, ref: KernelRef, trial: Trial) -> Path:
        text = format_case(
            SavedCase(ref, trial.recipe, trial.symptom, trial.verdict.launches, trial.relation)
        )
        label = re.sub(r"[^a-z0-9]+", "-", f"{ref.name.rpartition(':')[2]} {trial.symptom}".lower())
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        return self.write(f"{label.strip('-')[:60]}-{digest}.json", text)

    def write(self, name: str, text: str) -> Path:
        """A file in cases/, whole or not at all."""
        partial = self.cases / f"{name}.{os.getpid()}.partial"
        partial.write_text(text, encoding="utf-8")
        return partial.replace(self.cases / name)

    def discard(self, case_file: Path) -> None:
        if case_file.name not in self._earlier_cases:
            case_file.unlink(missing_ok=True)

    def saved_cases(self, ref: KernelRef) -> Iterator[SavedCase]:
        """What earlier runs saved for this kernel. A file that cannot be read is an error."""
        every = (parse_case(raw, self.cases / name) for name, raw in self._earlier_cases.items())
        return (saved for saved in every if saved.kernel.name == ref.name)

    def append(self, line: str) -> None:
        # Unbuffered, it is one write, which another process's cannot split.
        with (self.path / RESULTS).open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def _record(self, ref: KernelRef, status: Status, detail: str, rest: dict[str, Any]) -> None:
        line = {"version": VERSION, "kernel": ref.name, "op": "nsa", "verdict": status}
        self.append(
            json.dumps(line | {"detail": detail, **rest, "run": self._run}, allow_nan=False)
        )

    def _prepare(self) -> None:
        try:
            self.cases.mkdir(parents=True, exist_ok=True)
            # A killed run may have left half a line, which must not swallow our first.
            with (self.path / RESULTS).open("a+b") as file:
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")
        except OSError as error:
            raise unwritable(self.path, error) from None


def _json_number(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
