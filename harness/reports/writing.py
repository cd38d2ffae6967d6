"""Read output folders, and write the three forms of their report."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from sparsecheck.folders import FINDINGS, PAGE, RESULTS, make_folder, unwritable, write_whole
from sparsecheck.reports.baseline import Outcomes, compare_runs
from sparsecheck.reports.junit import render_junit
from sparsecheck.reports.merging import Additions, copy_case_files, merged_lines, results_file
from sparsecheck.reports.page import render_page
from sparsecheck.reports.reading import FindingRecord, parse_finding, parse_row, read_lines
from sparsecheck.reports.report import Report, not_among
from sparsecheck.reports.summary import render_summary
from sparsecheck.reports.tally import Tally


def report_on_run(out: Path, started: str) -> Report:
    """Of one run alone, since an earlier one's faults may have been mended. Those are listed."""
    report = Report(Tally(), [])
    for _, row in read_lines(out / RESULTS, parse_row, report.warnings, containing=started):
        report.tally.add(row)
    records = [record for _, record in _findings([out / FINDINGS], out, report.warnings)]
    report.records = [record for record in records if record.started == started]
    report.earlier = not_among(records, report.records)
    _write(report, out)
    return report


def report_on_folders(sources: Sequence[Path], baseline: Path | None, out: Path) -> Report:
    """Nothing is written until every source has been read."""
    files = [results_file(source) for source in sources]
    report, before, after = Report(Tally(), []), Outcomes(), Outcomes()
    if baseline:
        for _, row in read_lines(results_file(baseline), parse_row, report.warnings):
            before.add(row)
    with _spool() as new_results, _spool() as new_findings:
        results = Additions(out / RESULTS, new_results)
        for text, row in merged_lines(files, parse_row, report.warnings):
            results.offer(text)
            report.tally.add(row)
            if baseline:
                after.add(row)
        findings = Additions(out / FINDINGS, new_findings)
        for text, record in _findings([f.with_name(FINDINGS) for f in files], out, report.warnings):
            findings.offer(text)
            report.records.append(record)
        present = (record for _, record in _findings([out / FINDINGS], out, []))
        report.earlier = not_among(present, report.records)
        if baseline:
            report.changes = compare_runs(before, after, report.known_symptoms)
        try:
            copy_case_files((file.parent for file in files), make_folder(out))
            results.append()
            findings.append()
            _write(report, out)
        except OSError as error:
            raise unwritable(out, error) from None
    return report


def _spool() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8")


def _findings(
    files: list[Path], out: Path, warnings: list[str]
) -> Iterator[tuple[str, FindingRecord]]:
    nearby = Path(os.path.relpath(out))
    for text, record in merged_lines(files, parse_finding, warnings):
        record.folder = out if nearby.parts[:1] == ("..",) else nearby
        yield text, record


def _write(report: Report, out: Path) -> None:
    forms = {PAGE: render_page, "report.md": render_summary, "junit.xml": render_junit}
    for name, render in forms.items():
        write_whole(out / name, render(report))
