"""What a kernel returned for a case, and what was made of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.tensors import OUTPUTS

UNDECIDED = "had near-ties that were only checked to be finite; return the indices to judge them"
OUR_FAULT = "sparsecheck's own code failed"


class Status(StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    FLAKY = "flaky"
    CRASH = "crash"
    HANG = "hang"
    REFUSED = "refused"
    NOT_RUN = "not run"

    @property
    def is_judged(self) -> bool:
        return self not in (Status.REFUSED, Status.NOT_RUN)


def gravest(statuses: Iterable[Status]) -> Status:
    """The first in the order above: a wrong result says more than a refusal."""
    return min(statuses, key=list(Status).index)


def in_brief(detail: str) -> str:
    """On one line. The last has the kernel's own place."""
    lines = [line.strip() for line in detail.splitlines() if line.strip()]
    return " ".join(lines if len(lines) <= 3 else [*lines[:2], "...", lines[-1]])


class Stray(NamedTuple):
    """Elements outside a sample that are plainly wrong, and the first of them."""

    elements: int
    where: tuple[int, ...]
    got: float
    expected: float | None  # None is any finite value


@dataclass(frozen=True)
class Result:
    """Some of out, lse, dq, dk and dv, shaped as `Problem.shape_of` says."""

    tensors: dict[str, Floats]
    lse_dtype: str = "float32"  # a narrower one adds its own rounding to the tolerance
    deviating: int = 0  # of repeated launches; the tensors are then those of one that deviated
    strays: dict[str, Stray] = field(default_factory=dict)


@dataclass(frozen=True)
class Backend:
    """What ran a kernel."""

    device: str
    emulator: str = ""  # an interpreter or CPU target in place of a GPU
    stand_in: bool = False  # the float32 fallback ran, in place of the case's dtype

    def __str__(self) -> str:
        parts = self.device, self.emulator, "float32 fallback" if self.stand_in else ""
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Closeness:
    """One tensor's errors, for reports."""

    rms_share: float
    absolute: float  # the largest error
    relative: float  # the norm of the error over the norm of the truth
    atol: float  # the least that passes `assert_close` beside its default rtol
    atol_and_rtol: float  # the least value that passes as both
    sketch: tuple[float, ...]


@dataclass(frozen=True)
class Comparison:
    """One tensor against the oracle, with the element that is furthest out."""

    share: float  # the largest error as a share of its tolerance; above 1 fails
    failed: int
    size: int
    sequence: int = 0
    token: int = 0  # counted from the sequence's start
    head: int = 0
    channel: int | None = None
    got: float = 0.0
    expected: float = 0.0
    budget: float = 0.0  # that element's tolerance, under its name in results files
    systematic: str = ""  # an error that no single element shows
    closeness: Closeness | None = None
    outside_sample: bool = False  # the count and the element are then those of a `Stray`
    invalid: str = ""  # why the worst of some indices is no valid choice
    undecided: int = 0  # elements that a near-tie leaves free to have any finite value
    gate: float | None = None  # the smallest relative error in all values that would fail
    unjudged: bool = False  # zeros would pass too, although the truth is not zero
    systematic_share: float = 0.0  # of what the gate allows, if that is passed

    @property
    def is_wrong(self) -> bool:
        return bool(self.failed or self.systematic)

    def describe(self, tensor: str) -> str:
        if self.systematic:
            return self.systematic
        output = OUTPUTS[tensor]
        row = f"sequence {self.sequence}, {output.row_word} {self.token}, " * bool(output.row_word)
        channel = "" if self.channel is None else f", {output.column_word} {self.channel}"
        place = f"at {row}head {self.head}{channel}"
        if self.invalid:
            return (
                f"{self.failed:,} of {self.size:,} slots are no valid choice; the worst, {place}, "
                f"is {self.got:.0f}, {self.invalid}"
            )
        if self.outside_sample:
            expected = "a finite value" if math.isinf(self.budget) else f"{self.expected:.6g}"
            return (
                f"{self.failed:,} of the elements outside the sample are plainly wrong; the first, "
                f"{place}, is {self.got:.6g}; expected {expected}"
            )
        return (
            f"{self.failed:,} of {self.size:,} elements are over tolerance; the worst, {place}, "
            f"is {self.got:.6g}; expected {self.expected:.6g} ± {self.budget:.2g}"
        )


@dataclass(frozen=True)
class SampleSize:
    """How much of a case was judged. A row or a key is one token in one head."""

    rows: int
    all_rows: int
    keys: int | None = None  # None without dk and dv
    all_keys: int | None = None

    def __str__(self) -> str:
        rows = f"{self.rows:,} of {self.all_rows:,} rows ({self.rows / self.all_rows:.1%})"
        if self.keys is None:
            return rows
        some = "all" if self.keys == self.all_keys else f"{self.keys:,} of"
        return f"{rows}, and dk and dv at {some} {self.all_keys:,} keys"


@dataclass(frozen=True)
class Verdict:
    status: Status
    backend: Backend
    detail: str = ""  # the reason for any status but a pass
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    launches: int = 1
    deviating: int = 0
    most_keys: int | None = None  # that one query sees
    logit_range: float | None = None  # the widest within one row
    triggers: tuple[str, ...] = ()
    sampled: SampleSize | None = None  # None: all of it was judged
    is_large: bool = False  # its result is too large to keep or diagnose
    rounding: str = ""  # the kernel's style, where its results tell that
