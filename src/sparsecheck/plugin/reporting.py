"""Write the report when a pytest run ends, if the run recorded anything."""

from typing import TYPE_CHECKING

import pytest

from sparsecheck.plugin.run import Run
from sparsecheck.reports.printable import printable
from sparsecheck.run.folders import PAGE, RUNS
from sparsecheck.run.runs import FINISHED, INTERRUPTED, end_run

if TYPE_CHECKING:
    from sparsecheck.reports.report import Report


class Reporter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._size_before = self._size()
        self._report: Report | None = None
        self._ending = FINISHED

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        is_signal = excinfo.type is KeyboardInterrupt
        self._ending = INTERRUPTED if is_signal else f"was stopped by pytest: {excinfo.value}"

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._ending = f"was ended by an error: {excinfo.value!r}"

    @pytest.hookimpl(trylast=True)  # after xdist has stopped its workers
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._size() != self._size_before:
            from sparsecheck.reports.writing import report_on_run

            end_run(self._run.out, self._run.started, self._ending)
            self._report = report_on_run(
                self._run.out,
                self._run.started,
                has_plots=self._ending != INTERRUPTED,
                owes_all_shares=not session.config.option.sparsecheck_shard,
            )

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._report is None:
            return
        from sparsecheck.reports.summary import share_tables

        terminalreporter.section("sparsecheck: worst error as a share of its tolerance")
        for table in share_tables(self._report):
            rows = [[printable(cell) for cell in row] for row in table]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            for row in rows:
                terminalreporter.line("  ".join(map(str.ljust, row, widths)).rstrip())
        for kernel in self._report.coverages:
            verdict = self._report.verdict_in_full(kernel)
            terminalreporter.line(printable(f"{kernel}: {verdict}"))
            for label, text in self._report.coverage_lines(kernel):
                terminalreporter.line(printable(f"  {label:<13}{text}"))
        terminalreporter.line(printable(f"{self._report.headline}. Report: {self._run.out / PAGE}"))

    def _size(self) -> int:
        runs = self._run.out / RUNS
        return runs.stat().st_size if runs.is_file() else 0
