"""The audit's page. A finding is listed as a fault only once its script has shown it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from confirmations import CONFIRMATIONS, Confirmation

from sparsecheck.impls.packages import package_presets
from sparsecheck.recipes.domain import Domain
from sparsecheck.reports import markdown
from sparsecheck.reports.reading import FindingRecord
from sparsecheck.reports.report import Report, count, replay_command
from sparsecheck.reports.writing import report_on_folders
from sparsecheck.run.folders import RUNS


class Checked(NamedTuple):
    name: str
    release: str
    report: Report

    @property
    def row(self) -> list[str]:
        if not self.report.tally.kernels:  # it ended before the kernel was loaded
            return [self.name, self.release, "0", "", self.report.headline]
        ((label, kernel),) = self.report.tally.kernels.items()
        symptoms = "; ".join(dict.fromkeys(finding.symptom for finding in self.report.findings))
        verdict = symptoms or self.report.verdict_in_full(label)
        return [self.name, self.release, f"{kernel.judged:,}", str(kernel.styles), verdict]

    @property
    def domain(self) -> list[str]:
        forward = package_presets()[self.name].capabilities.forward
        return [self.name, forward.op, forward.describe(unlike=Domain(op=forward.op))]

    @property
    def devices(self) -> set[str]:
        kernels = self.report.tally.kernels.values()
        return {b.emulator or b.device for kernel in kernels for b in kernel.backends}


class Audit:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checked = [
            Checked(name, (own / "release").read_text(), report_on_folders([own], None, own))
            for name in package_presets()
            if ((own := folder / name) / RUNS).exists()
        ]
        self._findings = [(c.name, finding) for c in self._checked for finding in c.report.findings]
        self._faults = [fault for fault in CONFIRMATIONS if fault.shown(folder)]
        confirmed = [pair for fault in self._faults for pair in self._findings_of(fault)]
        self._unconfirmed = [pair for pair in self._findings if pair not in confirmed]
        self._passed = [c for c in self._checked if c.report.exit_status == 0]
        self._open = [c for c in self._checked if c not in self._passed and not c.report.findings]

    @property
    def is_settled(self) -> bool:
        return bool(self._checked) and not self._open and not self._unconfirmed

    @property
    def headline(self) -> str:
        devices = " and ".join(sorted(set().union(*(c.devices for c in self._checked))))
        confirmed = len(self._findings) - len(self._unconfirmed)
        faults = sum(bool(self._findings_of(fault)) for fault in self._faults)
        return (
            f"Of {count(len(self._checked), 'preset')} on {devices or 'no device'}, "
            f"{len(self._passed)} pass and {len(self._open)} have no verdict. "
            f"Scripts confirm {confirmed} of {count(len(self._findings), 'finding')} in the rest, "
            f"as {count(faults, 'fault')}."
        )

    def page(self) -> str:
        return "\n\n".join(self._parts()) + "\n"

    def _parts(self) -> Iterator[str]:
        yield "# The audit"
        yield self.headline
        yield "`ci/packages/audit.py` writes this page, by the method in `docs/packages.md`."
        headers = "Kernel", "Release", "Cases", "Logits", "Verdict"
        yield markdown.table(headers, (checked.row for checked in self._checked))
        if self._unconfirmed:
            yield "## Not confirmed"
            rows = ([name, f.symptom, f.case, replay_command(f)] for name, f in self._unconfirmed)
            yield markdown.table(("Kernel", "Finding", "Case", "Reproducer"), rows)
        for title, is_found in ("Faults", True), ("Faults that only their scripts show", False):
            if faults := [f for f in self._faults if bool(self._findings_of(f)) == is_found]:
                yield f"## {title}"
                yield from (part for fault in faults for part in self._section(fault))
        yield "## Domains"
        headers = "Kernel", "Operator", "Where it differs from the operator's default"
        yield markdown.table(headers, (checked.domain for checked in self._checked))

    def _section(self, fault: Confirmation) -> Iterator[str]:
        kernel, _, name = fault.name.partition("--")
        yield f"### {markdown.code(kernel)}: {name.replace('-', ' ')}"
        yield fault.fault
        command = f"$ python ci/packages/confirm/{fault.script.name}"
        yield markdown.block(f"{command}\n{fault.shown(self._folder)}")
        if rows := [[name, f.symptom, f.case] for name, f in self._findings_of(fault)]:
            yield markdown.table(("Kernel", "Finding", "Shrunk case"), rows)

    def _findings_of(self, fault: Confirmation) -> list[tuple[str, FindingRecord]]:
        return [(n, f) for n, f in self._findings if f.symptom in fault.symptoms.get(n, ())]
