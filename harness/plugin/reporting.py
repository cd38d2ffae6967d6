"""Write the report when a pytest run ends, if the run recorded anything."""

from typing import TYPE_CHECKING

import pytest

from sparsecheck.folders import PAGE, RESULTS
from sparsecheck.plugin.run import Run
from sparsecheck.printable import printable

if TYPE_CHECKING:
    from sparsecheck.reports.report import Report


class Reporter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._size_before = self._size()
        self._report: Report | None = None

    def pytest_sessionfinish(self) -> None:
        if self._size() != self._size_before:
            from sparsecheck.reports.writing import report_on_run

            self._report = report_on_run(self._run.out, self._run.started)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._report is None:
            return
        from sparsecheck.reports.summary import share_tables

        terminalreporter.section("sparsecheck: worst error as a share of its budget")
        for table in share_tables(self._report):
            rows = [[printable(cell) for cell in row] for row in table]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            for row in rows:
                terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())
        terminalreporter.line(f"{self._report.headline}. Report: {self._run.out / PAGE}")

    def _size(self) -> int:
        results = self._run.out / RESULTS
        return results.stat().st_size if results.is_file() else 0
