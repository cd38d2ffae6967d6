"""report.md: the verdict in Markdown, short enough for a CI summary."""

from collections.abc import Iterator, Sequence

from sparsecheck.reports import markdown
from sparsecheck.reports.report import Report, count, coverage_text, diagnosis_text, format_share
from sparsecheck.spec.operators import table_columns
from sparsecheck.spec.verdict import UNDECIDED

_MOST_ROWS, _MOST_FINDINGS, _MOST_TEXT = 100, 20, 4000


def share_tables(report: Report) -> list[list[tuple[str, ...]]]:
    """Each has headers, then the worst share of the budget for a kernel, operator and dtype."""
    ops = {op for (_, op, _), group in report.tally.groups.items() if group.judged}
    return [_share_table(report, *columns) for columns in table_columns(ops)]


def _share_table(report: Report, tensors: tuple[str, ...], ops: set[str]) -> list[tuple[str, ...]]:
    rows = [
        (
            *(report.tally.kernels[kernel].name, op, dtype),
            f"{group.judged:,}",
            f"{group.spanning:,}",
            *(
                format_share(group.tensors[t].worst if t in group.tensors else None)
                for t in tensors
            ),
            "; ".join(map(str, group.backends)),
        )
        for (kernel, op, dtype), group in sorted(report.tally.groups.items())
        if group.judged and op in ops
    ]
    return [("kernel", "op", "dtype", "cases", "3+ blocks", *tensors, "ran on"), *rows]


def render_summary(report: Report) -> str:
    return "\n\n".join(_parts(report)) + "\n"


def _parts(report: Report) -> Iterator[str]:
    yield f"## sparsecheck: {markdown.text(report.headline)}"
    yield from (f"**Warning:** {markdown.text(warning)}" for warning in report.warnings)
    if report.changes:
        yield f"### {report.changes.headline}"
        yield from _table(("change", "kernel", "what"), report.changes.rows)
    verdicts = [
        (
            name,
            report.verdict_in_full(name),
            f"{kernel.judged:,}",
            str(kernel.styles),
            "; ".join(
                f"{kernel.statuses[status]:,} {status}: {next(iter(reasons))}"
                for status, reasons in kernel.reasons.items()
            ),
        )
        for name, kernel in ((name, report.tally.kernels[name]) for name in report.verdicts)
    ]
    yield from _table(("kernel", "verdict", "cases", "logits", "not checked"), verdicts)
    for name in list(report.verdicts)[:_MOST_FINDINGS]:
        if lines := report.coverage_lines(name):
            yield f"{markdown.text(name)}: {markdown.text(report.verdict_in_full(name))}"
            yield markdown.block(coverage_text(lines)[:_MOST_TEXT])
    samples = [
        (name, f"{cases:,}", sample)
        for name, kernel in report.tally.kernels.items()
        for sample, cases in kernel.samples.items()
    ]
    yield from _table(("kernel", "cases", "judged on a sample of"), samples)
    for name, kernel in report.tally.kernels.items():
        if kernel.undecided:
            yield f"{markdown.text(name)}: {count(kernel.undecided, 'case')} {UNDECIDED}."
    for finding in report.findings[:_MOST_FINDINGS]:
        title = f"{markdown.text(finding.kernel)}: {markdown.text(finding.symptom)}"
        yield f"### {title}{' (known)' * bool(finding.known)}"
        yield markdown.block(diagnosis_text(finding)[:_MOST_TEXT])
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        yield f"And {count(more, 'more finding')}."
    if tables := share_tables(report):
        yield "### Worst error as a share of its budget"
    for headers, *rows in tables:
        yield from _table(headers, rows)
    if report.earlier:
        yield f"The folder also holds {count(len(report.earlier), 'finding')} from other runs."


def _table(headers: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    if rows:
        yield markdown.table(headers, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        yield f"And {count(len(rows) - _MOST_ROWS, 'more row')}."
