"""What the command line prints. Kernel names and error text are never read as markup."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.search.trial import Trial
from sparsecheck.reports.columns import table_columns
from sparsecheck.reports.printable import printable
from sparsecheck.reports.report import Report, count, format_share, replay_command
from sparsecheck.run.folders import PAGE
from sparsecheck.run.summary import Summary
from sparsecheck.spec.coverage import PARTIAL
from sparsecheck.spec.styles import PLAIN
from sparsecheck.spec.verdict import UNDECIDED, Status, in_brief

_MOST_LISTED = 20
_MOST_SPACED = 5  # columns of results; more would leave no room for a name in 80 characters


def plain(text: str, style: str = "") -> Text:
    """Someone else's words, with terminal control codes spelled out."""
    return Text(printable(text), style)


def print_text(console: Console, text: str, style: str = "") -> None:
    _line(console, plain(text, style))


def print_trial(console: Console, kernel: str, trial: Trial) -> None:
    style = {Status.PASS: "green", Status.NOT_RUN: "yellow"}.get(trial.verdict.status, "red")
    _line(
        console, Text.assemble(plain(kernel, "bold"), ": ", plain(trial.symptom, f"bold {style}"))
    )
    _field(console, "case", describe_recipe(trial.recipe))
    _field(console, "ran on", str(trial.verdict.backend))
    if trial.verdict.rounding not in ("", str(PLAIN)):
        _field(console, "logits", trial.verdict.rounding)
    if trial.verdict.sampled:
        _field(console, "sampled", str(trial.verdict.sampled))
    print_lines(console, "detail", trial.verdict.detail.splitlines())


def print_lines(console: Console, label: str, lines: list[str]) -> None:
    for position, line in enumerate(lines):
        _field(console, "" if position else label, line)


def print_diagnosis(console: Console, diagnosis: Diagnosis) -> None:
    for label, text in (("pattern", diagnosis.pattern), ("probe", diagnosis.keys)):
        if text:
            _field(console, label, text)
    for position, cause in enumerate(diagnosis.matches):
        _field(console, "or" if position else "matches:", str(cause))
    suggested = str(diagnosis.inferred or "")
    needs, measured = "; ".join(diagnosis.needs), "; ".join(diagnosis.measured)
    for label, text in (("needs", needs), ("measured", measured), ("suggests", suggested)):
        if text:
            _field(console, label, text)


def print_finding(console: Console, kernel: str, finding: Finding) -> None:
    print_trial(console, kernel, finding.trial)
    print_lines(console, "where", list(finding.where))
    print_diagnosis(console, finding.diagnosis)
    also = "; ".join(finding.symptoms[1:])
    for label, text in (("also", also), ("known", finding.excuse), ("unlisted", finding.unlisted)):
        if text:
            _field(console, label, text)
    _field(console, "replay", f"sparsecheck replay {shlex.quote(str(finding.case_file))}")
    if finding.script:
        _field(console, "script", str(finding.script))
    console.print()


def print_summaries(console: Console, summaries: list[Summary]) -> None:
    judged = {name for summary in summaries for name in summary.worst}
    tables = table_columns({op for summary in summaries for op in summary.ops} or {"nsa"}, judged)
    for number, (tensors, ops) in enumerate(tables):
        shown = [s for s in summaries if s.ops & ops or not (s.ops or number)]
        if number:
            console.print()
        console.print(_summary_table(shown, tensors))
    _line(
        console,
        Text("Worst error as a share of its tolerance: above 1 fails, - is unchecked.", "dim"),
    )
    console.print()
    for summary in summaries:
        for note in _notes(summary):
            _line(console, Text.assemble(plain(summary.ref.label, "bold"), ": ", plain(note)))
        print_coverage(console, summary)


def print_coverage(console: Console, summary: Summary) -> None:
    for label, text in summary.coverage.lines(summary.verdict):
        _line(console, Text.assemble((f"  {label:<13}", "dim"), plain(text)))


def _summary_table(summaries: list[Summary], tensors: tuple[str, ...]) -> Table:
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("cases", *tensors)]
    table = Table(
        Column("kernel", overflow="fold"),
        Column("verdict", no_wrap=True),
        *numbers,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
        collapse_padding=len(tensors) > _MOST_SPACED,
    )
    for summary in summaries:
        shares = [_share(summary.worst.get(name)) for name in tensors]
        table.add_row(plain(summary.ref.label), _verdict(summary), f"{summary.judged:,}", *shares)
    return table


def print_report(console: Console, report: Report, out: Path) -> None:
    print_text(console, report.headline, "bold")
    for finding in report.findings[:_MOST_LISTED]:
        notes = " (known)" * bool(finding.known) + f" in {finding.origin}" * bool(finding.origin)
        print_text(console, f"  {finding.kernel}: {finding.symptom}{notes}")
        if finding.origin and finding.case_file:
            print_text(console, f"    {replay_command(finding)}")
    for kernel, verdict in list(report.verdicts.items())[:_MOST_LISTED]:
        is_told = verdict == PARTIAL or report.ledger.processes(kernel)
        for label, text in report.coverage_lines(kernel) if is_told else ():
            print_text(console, f"  {kernel}: {label}: {text}")
    if report.changes:
        print_text(console, report.changes.headline, "bold")
        for kind, kernel, text in report.changes.rows:
            print_text(console, f"  {kind}: {kernel}: {text}")
    print_whereabouts(console, report, out)


def print_whereabouts(console: Console, report: Report, out: Path) -> None:
    for warning in report.warnings:
        print_text(Console(stderr=True), f"warning: {warning}", "yellow")
    kept = f" (it also lists {count(len(report.earlier), 'earlier finding')})"
    print_text(console, f"report: {out / PAGE}{kept if report.earlier else ''}")


def _verdict(summary: Summary) -> Text:
    verdict = summary.verdict
    if verdict == Status.PASS:
        return Text(summary.coverage.qualified_pass, "green")
    return Text(verdict, "bold red" if summary.unexpected else "yellow")


def _share(share: float | None) -> Text:
    if share is None:
        return Text("-", "dim")
    return Text(format_share(share), "red" if share > 1 else "")


def _notes(summary: Summary) -> Iterator[str]:
    if summary.judged:
        ran = "; ".join(f"{cases:,} on {backend}" for backend, cases in summary.backends.items())
        yield f"{count(len(summary.specialisations), 'specialisation')}; {ran}"
    if styles := str(summary.styles):
        yield f"logits are formed as {styles}"
    for sample, cases in Counter(summary.samples).items():
        yield f"{count(cases, 'case')} judged on a sample: {sample}"
    if summary.undecided:
        yield f"{count(summary.undecided, 'case')} {UNDECIDED}"
    if summary.relations:
        yield f"properties checked: {', '.join(sorted(summary.relations))}"
    for finding in summary.findings:
        name = finding.trial.symptom + (" (known)" if finding.expected else "")
        also = f", also as {' and '.join(finding.symptoms[1:])}," * (len(finding.symptoms) > 1)
        yield f"{name}{also} in {count(finding.cases.total() or 1, 'case')}: {finding.case_file}"
        yield from finding.where_else
    met = [symptom for finding in summary.findings for symptom in finding.symptoms]
    for entry in summary.stale:
        state = "excuses no finding" if entry.names_any(met) else "no longer fails"
        yield f"known failure {state}: {entry.symptom} {entry.cause}".rstrip()
    for status, reason in summary.gaps.items() if summary.verdict != PARTIAL else ():
        cases, total = summary.statuses[status], summary.statuses.total()
        share = (
            f" {cases:,} of {count(total, 'case')} ({cases / total:.0%}), first" if cases else ""
        )
        yield f"{status}{share}: {in_brief(reason)}"


def _field(console: Console, label: str, text: str) -> None:
    _line(console, Text.assemble((f"  {label:<9}", "dim"), plain(text)))


def _line(console: Console, text: Text) -> None:
    console.print(text, soft_wrap=True)  # a wrapped command could not be pasted
