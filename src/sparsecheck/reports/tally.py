"""Everything that the reports show, gathered one result at a time."""

import math
import re
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparsecheck.files.case_file import Origin
from sparsecheck.reports.reading import FAILURES, Figures, Row
from sparsecheck.spec.styles import StyleTally
from sparsecheck.spec.verdict import Backend, Status

ASSERTIONS = "assert_correct"  # what the tests that call it are gathered under
MOST_COMPARED = 10  # implementations that are plotted, and get a distance from each other
_REASONS = 5  # kept for each kernel and status


def _floats() -> "array[float]":
    return array("d")


@dataclass
class TensorTally:
    shares: "array[float]" = field(default_factory=_floats)  # each case's worst element
    absolutes: "array[float]" = field(default_factory=_floats)
    relatives: "array[float]" = field(default_factory=_floats)

    def add(self, figures: Figures) -> None:
        self.shares.append(figures.share)
        if figures.sketch:
            self.absolutes.append(figures.absolute)
            self.relatives.append(figures.relative)

    @property
    def worst(self) -> float:
        return max(self.shares)

    @property
    def absolute(self) -> float | None:
        return max(self.absolutes, default=None)

    @property
    def typical(self) -> float:
        return statistics.median_high(self.shares)

    @property
    def relative(self) -> float | None:
        """The typical one: the largest is that of a case whose truth is nearly zero."""
        return statistics.median_high(self.relatives) if self.relatives else None


@dataclass
class Tolerances:
    """The tightest under which every passing case would pass `assert_close` too."""

    cases: int = 0
    atol_alone: float = 0.0
    atol: float = 0.0  # beside torch's default rtol
    equal: dict[str, float] = field(default_factory=dict)  # atol = rtol, by tensor

    def add(self, row: Row) -> None:
        self.cases += 1
        for name, figures in row.tensors.items():
            self.atol_alone = max(self.atol_alone, figures.absolute)
            self.atol = max(self.atol, figures.atol)
            self.equal[name] = max(self.equal.get(name, 0.0), figures.atol_and_rtol)


@dataclass
class Group:
    """One kernel, operator and dtype."""

    statuses: Counter[Status] = field(default_factory=Counter)
    spanning: int = 0  # cases of three or more blocks
    backends: Counter[Backend] = field(default_factory=Counter)
    tensors: dict[str, TensorTally] = field(default_factory=lambda: defaultdict(TensorTally))
    ordinary: Tolerances = field(default_factory=Tolerances)
    every: Tolerances = field(default_factory=Tolerances)

    @property
    def judged(self) -> int:
        return self.backends.total()

    @property
    def failed(self) -> int:
        return self.judged - self.statuses[Status.PASS]


@dataclass
class LayerTally:
    """The judged calls of one module of a live model."""

    calls: int = 0
    tensors: dict[str, TensorTally] = field(default_factory=lambda: defaultdict(TensorTally))
    first_wrong: Origin | None = None
    symptom: str = ""  # of that call

    def add(self, row: Row, origin: Origin) -> None:
        self.calls += 1
        for name, figures in row.tensors.items():
            self.tensors[name].add(figures)
        if row.status in FAILURES and (not self.first_wrong or origin.step < self.first_wrong.step):
            self.first_wrong, self.symptom = origin, row.symptom


@dataclass
class KernelTally:
    """One kernel, or one test that calls `assert_correct`."""

    name: str
    op: str
    groups: dict[tuple[str, str], Group] = field(default_factory=dict)  # by operator and dtype
    statuses: Counter[Status] = field(default_factory=Counter)
    backends: Counter[Backend] = field(default_factory=Counter)
    reasons: dict[Status, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    triggers: Counter[str] = field(default_factory=Counter)
    relations: Counter[str] = field(default_factory=Counter)
    samples: Counter[str] = field(default_factory=Counter)  # cases, by how much was judged
    undecided: int = 0  # cases in which a near-tie left elements without a tolerance
    unjudged: int = 0  # cases in which zeros would have passed some tensor
    styles: StyleTally = field(default_factory=StyleTally)
    has_a_check: bool = False  # and so needs its plan's record
    layers: dict[str, LayerTally] = field(default_factory=lambda: defaultdict(LayerTally))
    # For each case with tensors: its worst share, length, most keys and logit range.
    points: "array[float]" = field(default_factory=_floats)

    @property
    def judged(self) -> int:
        return self.backends.total()

    @property
    def worst(self) -> float | None:
        return max(self.points[::4], default=None)

    @property
    def layers_in_order(self) -> list[tuple[str, LayerTally]]:
        """Layer 2 comes before layer 10."""
        padded = {name: re.sub(r"\d+", lambda n: n[0].zfill(9), name) for name in self.layers}
        return sorted(self.layers.items(), key=lambda item: padded[item[0]])

    @property
    def is_a_test(self) -> bool:
        """Its name is then pytest's id, where a kernel's has one colon at most."""
        return "::" in self.name and not self.has_a_check

    @property
    def implementation(self) -> str:
        return ASSERTIONS if self.is_a_test else self.name

    @property
    def ops(self) -> set[str]:
        """A result without a dtype had no case, and its operator is a guess."""
        return {op for op, dtype in self.groups if dtype} or {self.op}


@dataclass
class Failure:
    """The cases of one kernel with one symptom."""

    first: Row
    cases: int = 0
    dtypes: set[str] = field(default_factory=set)


class Tally:
    def __init__(self) -> None:
        self.kernels: dict[str, KernelTally] = {}
        self.failures: dict[tuple[str, str], Failure] = {}
        self.distances: dict[tuple[str, str], dict[str, array[float]]] = defaultdict(
            lambda: defaultdict(_floats)
        )
        self.runs: dict[str, str] = {}  # the seed, by when it started
        self.environments: Counter[tuple[tuple[str, str], ...]] = Counter()
        self.compared: list[str] = []
        self._sketches: dict[int, dict[str, dict[str, Sequence[float]]]] = defaultdict(dict)

    @property
    def groups(self) -> dict[tuple[str, str, str], Group]:
        """By kernel, operator and dtype."""
        return {
            (label, *key): group
            for label, kernel in self.kernels.items()
            for key, group in kernel.groups.items()
        }

    def add(self, row: Row) -> None:
        if row.kernel not in self.kernels:
            self.kernels[row.kernel] = KernelTally(row.name, row.op)
        kernel = self.kernels[row.kernel]
        if (row.op, row.dtype) not in kernel.groups:
            kernel.groups[row.op, row.dtype] = Group()
        group = kernel.groups[row.op, row.dtype]
        self.runs[row.started] = row.seed
        self.environments[row.environment] += 1
        kernel.statuses[row.status] += 1
        kernel.has_a_check |= row.of_a_check
        group.statuses[row.status] += 1
        if row.status in (*FAILURES, Status.REFUSED):
            failure = self.failures.setdefault((row.kernel, row.symptom), Failure(row))
            failure.cases += 1
            failure.dtypes.add(row.dtype)
        if not row.is_judged:
            reasons, reason = (
                kernel.reasons[row.status],
                row.detail.strip().partition("\n")[0][:300],
            )
            reasons[
                reason if reason in reasons or len(reasons) < _REASONS else "other reasons"
            ] += 1
            return
        backend = row.backend or Backend("unknown")
        kernel.op = row.op
        kernel.backends[backend] += 1
        group.backends[backend] += 1
        kernel.triggers.update(row.triggers or ())
        kernel.relations.update([row.relation] if row.relation else ())
        kernel.samples.update([row.sampled] if row.sampled else ())
        kernel.undecided += row.is_undecided
        kernel.unjudged += row.is_unjudged
        if row.origin:
            kernel.layers[row.origin.module].add(row, row.origin)
        if row.tensors and row.recipe:
            self._add_figures(row, kernel, group)
            if kernel.implementation not in self.compared and len(self.compared) < MOST_COMPARED:
                self.compared.append(kernel.implementation)
            if row.name in self.compared:
                self._add_distances(row)

    def _add_figures(self, row: Row, kernel: KernelTally, group: Group) -> None:
        recipe, length = row.recipe, max(row.recipe["k_lens"], default=0)
        scale = recipe["scale"] or recipe["head_dim"] ** -0.5
        kernel.styles.add(row.rounding, scale, bool(row.backend and row.backend.stand_in))
        group.spanning += length > 2 * recipe["block_size"]
        for name, figures in row.tensors.items():
            group.tensors[name].add(figures)
        worst = max(figures.share for figures in row.tensors.values())
        traits = (math.nan if x is None else x for x in (row.most_keys, row.logit_range))
        kernel.points.extend((worst, length, *traits))

        is_measured = all(f.sketch for name, f in row.tensors.items() if name != "indices")
        # A fallback does not round as the dtype does, so it would promise too much.
        if row.status is Status.PASS and is_measured and not (row.backend and row.backend.stand_in):
            group.every.add(row)
            families = recipe["values"], recipe["grad_values"] or "normal"
            if families == ("normal", "normal") and recipe["scale"] is None and not row.origin:
                group.ordinary.add(row)

    def _add_distances(self, row: Row) -> None:
        earlier = self._sketches[row.case]
        if row.kernel in earlier:
            return
        ours = {name: f.sketch for name, f in row.tensors.items() if f.sketch}
        for other, theirs in earlier.items():
            first, second = sorted((row.kernel, other), key=self._rank)
            for name in ours.keys() & theirs.keys():
                self.distances[first, second][name].append(math.dist(ours[name], theirs[name]))
        earlier[row.kernel] = ours

    def _rank(self, kernel: str) -> int:
        return self.compared.index(self.kernels[kernel].name)
