"""The output folder: `results.jsonl`, appended as a run goes, and `cases/`."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sparsecheck.properties.trial import Trial
from sparsecheck.spec.case_file import SavedCase, format_case, read_case
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.kernel import KernelRef
from sparsecheck.spec.verdict import Status

VERSION = 1


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise invalid("--out", str(path), f"a writable folder ({error.strerror})") from None
    return path


class OutputFolder:
    """Only ever adds to the folder, so an earlier run's findings stay."""

    def __init__(self, path: Path, seed: int) -> None:
        self._results, self._cases = path / "results.jsonl", path / "cases"
        self._run = {"started": datetime.now(UTC).isoformat(timespec="milliseconds"), "seed": seed}
        try:
            self._cases.mkdir(parents=True, exist_ok=True)
            self._end_cut_line()
        except OSError as error:
            raise invalid("--out", str(path), f"a writable folder ({error.strerror})") from None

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
        self._append(ref, verdict.status, verdict.detail, {**details, "tensors": tensors})

    def record_gap(self, ref: KernelRef, reason: str) -> None:
        self._append(ref, Status.NOT_RUN, reason, {"backend": None, "recipe": None, "tensors": {}})

    def save_case(self, ref: KernelRef, trial: Trial) -> Path:
        text = format_case(
            SavedCase(ref, trial.recipe, trial.symptom, trial.verdict.launches, trial.relation)
        )
        label = re.sub(r"[^a-z0-9]+", "-", f"{ref.name.rpartition(':')[2]} {trial.symptom}".lower())
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        path = self._cases / f"{label.strip('-')[:60]}-{digest}.json"
        partial = path.with_suffix(".partial")
        partial.write_text(text, encoding="utf-8")
        return partial.replace(path)

    def case_files(self) -> list[Path]:
        return sorted(self._cases.glob("*.json"))

    def saved_cases(self, ref: KernelRef) -> Iterator[SavedCase]:
        """What earlier runs saved for this kernel. A file that cannot be read is an error."""
        every = map(read_case, self.case_files())
        return (saved for saved in every if saved.kernel.name == ref.name)

    def _append(self, ref: KernelRef, status: Status, detail: str, rest: dict[str, Any]) -> None:
        line = {"version": VERSION, "kernel": ref.name, "op": "nsa", "verdict": status}
        line |= {"detail": detail, **rest, "run": self._run}
        with self._results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def _end_cut_line(self) -> None:
        """A killed run may have left half a line, which must not swallow our first."""
        with self._results.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                if file.read(1) != b"\n":
                    file.write(b"\n")


def _json_number(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
