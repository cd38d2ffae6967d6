"""Read output folders, and write the three forms of their report."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from sparsecheck.reports.baseline import Change, Changes, Outcomes, compare_runs
from sparsecheck.reports.junit import render_junit
from sparsecheck.reports.ledger import Ledger, parse_event
from sparsecheck.reports.merging import (
    Additions,
    copy_case_files,
    merged_lines,
    results_file,
    with_ranks,
)
from sparsecheck.reports.page import render_page
from sparsecheck.reports.reading import FindingRecord, parse_finding, parse_row, read_lines
from sparsecheck.reports.report import Report, not_among
from sparsecheck.reports.summary import render_summary
from sparsecheck.reports.tally import Tally
from sparsecheck.run.folders import (
    FINDINGS,
    JUNIT,
    PAGE,
    RESULTS,
    RUNS,
    SUMMARY,
    make_folder,
    unwritable,
    write_whole,
)


def report_on_run(
    out: Path, started: str, *, has_plots: bool = True, owes_all_shares: bool = False
) -> Report:
    """Of one run alone, since an earlier one's faults may have been mended. Those are listed."""
    report = Report(Tally(), [], ledger=Ledger(owes_all_shares=owes_all_shares))
    for _, row in read_lines(out / RESULTS, parse_row, report.warnings, containing=started):
        report.tally.add(row)
    for _, event in read_lines(out / RUNS, parse_event, report.warnings, containing=started):
        report.add_event(event)
    records = [record for _, record in _findings([out / FINDINGS], out, report.warnings)]
    report.records = [record for record in records if record.started == started]
    report.earlier = not_among(records, report.records)
    _write(report, out, has_plots)
    return report


def report_on_folders(sources: Sequence[Path], baseline: Path | None, out: Path) -> Report:
    """Nothing is written until every source has been read."""
    files = [results_file(each) for source in sources for each in with_ranks(source)]
    report, after = Report(Tally(), []), Outcomes()
    with _spool() as new_results, _spool() as new_findings, _spool() as new_events:
        results = Additions(out / RESULTS, new_results)
        for text, row in merged_lines(files, parse_row, report.warnings):
            results.offer(text)
            report.tally.add(row)
            if baseline:
                after.add(row)
        events = Additions(out / RUNS, new_events)
        for text, event in merged_lines(
            [f.with_name(RUNS) for f in files], parse_event, report.warnings
        ):
            events.offer(text)
            report.add_event(event)
        findings = Additions(out / FINDINGS, new_findings)
        for text, record in _findings([f.with_name(FINDINGS) for f in files], out, report.warnings):
            findings.offer(text)
            report.records.append(record)
        present = (record for _, record in _findings([out / FINDINGS], out, []))
        report.earlier = not_among(present, report.records)
        if baseline:
            report.changes = _changes(report, results_file(baseline), after)
        try:
            copy_case_files((file.parent for file in files), make_folder(out))
            for additions in (results, events, findings):
                additions.append()
            _write(report, out, has_plots=True)
        except OSError as error:
            raise unwritable(out, error) from None
    return report


def _changes(report: Report, baseline: Path, after: Outcomes) -> Changes:
    before, ledger = Outcomes(), Ledger()
    for _, row in read_lines(baseline, parse_row, report.warnings):
        before.add(row)
    for _, event in read_lines(baseline.with_name(RUNS), parse_event, report.warnings):
        ledger.add(event)
    changes = compare_runs(before, after, report.known_symptoms)
    had = {gap for kernel in ledger.kernels for c in ledger.coverages(kernel) for gap in c.gaps}
    for kernel in report.partial:
        gaps = (gap for coverage in report.coverages[kernel] for gap in coverage.gaps)
        changes.unchecked += [Change(kernel, gap) for gap in gaps if gap not in had]
    return changes


def _spool() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8")


def _findings(
    files: list[Path], out: Path, warnings: list[str]
) -> Iterator[tuple[str, FindingRecord]]:
    nearby = Path(os.path.relpath(out))
    for text, record in merged_lines(files, parse_finding, warnings):
        record.folder = out if nearby.parts[:1] == ("..",) else nearby
        yield text, record


def _write(report: Report, out: Path, has_plots: bool) -> None:
    write_whole(out / JUNIT, render_junit(report))
    write_whole(out / SUMMARY, render_summary(report))
    write_whole(out / PAGE, render_page(report, has_plots))
