"""The overview that opens a report: a row for each implementation, a column for each operator."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sparsecheck.recipes.catalogue import BUILT_IN
from sparsecheck.reports.reading import FAILURES, FindingRecord
from sparsecheck.reports.report import Report, count
from sparsecheck.reports.tally import ASSERTIONS
from sparsecheck.spec.coverage import KNOWN, PARTIAL, kernel_verdict
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.verdict import Status

_GRAVEST_FIRST = (*FAILURES, PARTIAL, Status.REFUSED, KNOWN, Status.PASS, Status.NOT_RUN)


class Cell(NamedTuple):
    kernels: list[str]  # the label of one kernel, or those of tests
    verdict: str
    in_full: str  # with what a pass is limited to
    worst: float | None
    cases: int
    notes: list[str]  # how many tests it stands for, and the cases that were not judged
    findings: dict[int, FindingRecord]  # by their number


@dataclass
class GridRow:
    name: str
    cells: dict[str, Cell]  # by operator
    ran_on: list[str]


@dataclass
class Grid:
    ops: list[str]
    rows: list[GridRow]

    @property
    def cells(self) -> list[Cell]:
        return [row.cells[op] for row in self.rows for op in self.ops if op in row.cells]


def build_grid(report: Report) -> Grid:
    """It has every kernel, and the rows with findings come first."""
    members: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for label, kernel in report.tally.kernels.items():
        for op in kernel.ops:
            members[kernel.implementation][op].append(label)
    rows = [_row(report, name, by_op) for name, by_op in members.items()]
    return Grid(in_order({op for row in rows for op in row.cells}), sorted(rows, key=_place))


def in_order(ops: set[str]) -> list[str]:
    return [*(op for op in OPERATORS if op in ops), *sorted(ops - OPERATORS.keys())]


def gravity(verdict: str) -> int:
    return _GRAVEST_FIRST.index(verdict)


def _place(row: GridRow) -> tuple[int, bool, int, bool, str]:
    gravest = min(gravity(cell.verdict) for cell in row.cells.values())
    return gravest, row.name == ASSERTIONS, -len(row.cells), row.name not in BUILT_IN, row.name


def _row(report: Report, name: str, by_op: dict[str, list[str]]) -> GridRow:
    kernels = (report.tally.kernels[label] for labels in by_op.values() for label in labels)
    ran_on = {str(backend) for kernel in kernels for backend in kernel.backends}
    cells = {op: _cell(report, labels, op) for op, labels in by_op.items()}
    return GridRow(name, cells, sorted(ran_on))


def _cell(report: Report, labels: list[str], op: str) -> Cell:
    kernels = {label: report.tally.kernels[label] for label in labels}
    owned = [
        (label, g) for label, k in kernels.items() for (o, _), g in k.groups.items() if o == op
    ]
    groups = [group for _, group in owned]
    statuses = sum((group.statuses for group in groups), Counter[Status]())
    if kernels[labels[0]].is_a_test:
        # A test may call several operators, and fail in only one.
        failing = {label for label, group in owned if group.failed}
        failures = [status for status in statuses if status in FAILURES]
        verdict = in_full = kernel_verdict(failures, False, statuses, is_whole=True)
        notes = [f"{len(failing):,} of " * bool(failing) + count(len(labels), "test")]
    else:
        failing, notes = set(labels), []
        verdict, in_full = report.verdicts[labels[0]], report.verdict_in_full(labels[0])
    notes += [f"{n:,} {s}" for s, n in statuses.items() if not s.is_judged and s != verdict]
    found = (report.findings_by_kernel.get(label, {}) for label in failing)
    findings = dict(sorted(item for by_number in found for item in by_number.items()))
    worst = max((t.worst for group in groups for t in group.tensors.values()), default=None)
    cases = sum(group.judged for group in groups)
    return Cell(labels, verdict, in_full, worst, cases, notes, findings)
