"""report.md: the verdict in Markdown, short enough for a CI summary."""

from collections.abc import Iterator, Sequence

from sparsecheck.reports import markdown
from sparsecheck.reports.columns import table_columns
from sparsecheck.reports.grid import Cell, build_grid
from sparsecheck.reports.report import Report, count, coverage_text, diagnosis_text, format_share
from sparsecheck.reports.tally import ASSERTIONS, Group
from sparsecheck.spec.coverage import KNOWN, PARTIAL
from sparsecheck.spec.tensors import OUTPUTS
from sparsecheck.spec.verdict import UNDECIDED, Status

_MOST_ROWS, _MOST_FINDINGS, _MOST_TEXT = 200, 20, 4000
_MOST_UNFOLDED = 6  # kernels and tests
_MARKS = {Status.PASS: "✅", Status.NOT_RUN: "⚪", KNOWN: "🔷", PARTIAL: "⚠️", Status.REFUSED: "⚠️"}
_TEST = f"{ASSERTIONS} in"


def share_tables(report: Report) -> list[list[tuple[str, ...]]]:
    """Each has headers, then the worst share of the tolerance for a kernel, operator and dtype."""
    tables = []
    for heading, is_a_test in (("kernel", False), (_TEST, True)):
        groups = [
            (kernel.name, op, dtype, group)
            for _, kernel in sorted(report.tally.kernels.items())
            for (op, dtype), group in sorted(kernel.groups.items())
            if group.judged and kernel.is_a_test == is_a_test
        ]
        judged = {name for *_, group in groups for name in group.tensors}
        for tensors, ops in table_columns({op for _, op, _, _ in groups}, judged):
            headers = heading, "op", "dtype", "cases", "3+ blocks", *tensors, "ran on"
            rows = [(name, op, dtype, *_shares(g, tensors)) for name, op, dtype, g in groups]
            tables.append([headers, *(row for row in rows if row[1] in ops)])
    return tables


def _shares(group: Group, tensors: tuple[str, ...]) -> tuple[str, ...]:
    return (
        f"{group.judged:,}",
        f"{group.spanning:,}",
        *(format_share(group.tensors[t].worst if t in group.tensors else None) for t in tensors),
        "; ".join(map(str, group.backends)),
    )


def render_summary(report: Report) -> str:
    return "\n\n".join(_parts(report)) + "\n"


def _parts(report: Report) -> Iterator[str]:
    yield f"## sparsecheck: {markdown.text(report.headline)}"
    yield from (f"**Warning:** {markdown.text(warning)}" for warning in report.warnings)
    yield from _grid(report)
    if report.changes:
        yield f"### {report.changes.headline}"
        yield from _table(("change", "kernel", "what"), report.changes.rows)
    for finding in report.findings[:_MOST_FINDINGS]:
        title = f"{markdown.text(finding.kernel)}: {markdown.text(finding.symptom)}"
        yield f"### {title}{' (known)' * bool(finding.known)}"
        yield markdown.block(diagnosis_text(finding)[:_MOST_TEXT])
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        yield f"And {count(more, 'more finding')}."
    yield from _coverages(report, report.partial)
    others = [name for name, verdict in report.verdicts.items() if verdict != PARTIAL]
    shares = (part for headers, *rows in share_tables(report) for part in _table(headers, rows))
    for title, parts in (
        ("Verdicts and what they cover", [*_verdicts(report), *_coverages(report, others)]),
        ("Worst error as a share of its tolerance", list(shares)),
        ("Error by layer", list(_layers(report))),
    ):
        if len(report.verdicts) > _MOST_UNFOLDED and parts:
            yield markdown.folded(title, "\n\n".join(parts))
        elif parts:
            yield from (f"### {title}", *parts)
    if report.earlier:
        yield f"The folder also holds {count(len(report.earlier), 'finding')} from other runs."


def _grid(report: Report) -> Iterator[str]:
    grid = build_grid(report)
    rows = [(row.name, *(_cell(row.cells.get(op)) for op in grid.ops)) for row in grid.rows]
    yield from _table(("", *grid.ops), rows)
    if report.judged:
        yield "Each number is the worst error as a share of its tolerance: above 1 fails."


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return ""
    share = "" if cell.worst is None else f" {format_share(cell.worst)}"
    return ", ".join([f"{_MARKS.get(cell.verdict, '❌')} {cell.in_full}{share}", *cell.notes])


def _verdicts(report: Report) -> Iterator[str]:
    kernels = [(name, report.tally.kernels[name]) for name in report.verdicts]
    for heading, is_a_test in (("kernel", False), (_TEST, True)):
        rows = [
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
            for name, kernel in kernels
            if kernel.is_a_test == is_a_test
        ]
        yield from _table((heading, "verdict", "cases", "logits", "not checked"), rows)
    samples = [
        (name, f"{cases:,}", sample)
        for name, kernel in kernels
        for sample, cases in kernel.samples.items()
    ]
    yield from _table(("", "cases", "judged on a sample of"), samples)
    for name, kernel in kernels:
        if kernel.undecided:
            yield f"{markdown.text(name)}: {count(kernel.undecided, 'case')} {UNDECIDED}."


def _layers(report: Report) -> Iterator[str]:
    for name, kernel in report.tally.kernels.items():
        tensors = [t for t in OUTPUTS if any(t in each.tensors for each in kernel.layers.values())]
        rows = [
            (
                module,
                f"{layer.calls:,}",
                *(format_share(t.worst if (t := layer.tensors.get(n)) else None) for n in tensors),
                f"{layer.symptom} {layer.first_wrong.when}" if layer.first_wrong else "",
            )
            for module, layer in kernel.layers_in_order
        ]
        yield from _table((f"calls {name}", "judged", *tensors, "first wrong"), rows)


def _coverages(report: Report, kernels: list[str]) -> Iterator[str]:
    covered = [(name, lines) for name in kernels if (lines := report.coverage_lines(name))]
    for name, lines in covered[:_MOST_ROWS]:
        yield f"{markdown.text(name)}: {markdown.text(report.verdict_in_full(name))}"
        yield markdown.block(coverage_text(lines)[:_MOST_TEXT])
    if len(covered) > _MOST_ROWS:
        yield f"And {count(len(covered) - _MOST_ROWS, 'more kernel')}."


def _table(headers: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    if rows:
        yield markdown.table(headers, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        yield f"And {count(len(rows) - _MOST_ROWS, 'more row')}."
