"""What a kernel returned for a case, and what was made of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.operators import MAPS


class Status(StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    FLAKY = "flaky"
    CRASH = "crash"
    HANG = "hang"
    REFUSED = "refused"
    NOT_RUN = "not run"


def gravest(statuses: Iterable[Status]) -> Status:
    """The first in the order above: a wrong result says more than a refusal."""
    return min(statuses, key=list(Status).index)


@dataclass(frozen=True)
class Result:
    """Some of out, lse, dq, dk and dv, shaped as `Case.shape_of` says."""

    tensors: dict[str, Floats]
    lse_dtype: str = "float32"  # a narrower one adds its own rounding to the budget
    deviating: int = 0  # of repeated launches; the tensors are then those of one that deviated


@dataclass(frozen=True)
class Backend:
    """What ran a kernel."""

    device: str
    emulator: str = ""  # an interpreter or CPU target in place of a GPU
    stand_in: bool = False  # float32 arithmetic in place of the case's dtype

    def __str__(self) -> str:
        parts = self.device, self.emulator, "float32 stand-in" if self.stand_in else ""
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

    share: float  # the largest error as a share of its budget; above 1 fails
    failed: int
    size: int
    sequence: int = 0
    token: int = 0  # counted from the sequence's start
    head: int = 0
    channel: int | None = None
    got: float = 0.0
    expected: float = 0.0
    budget: float = 0.0
    systematic: str = ""  # an error that no single element shows
    closeness: Closeness | None = None

    @property
    def is_wrong(self) -> bool:
        return bool(self.failed or self.systematic)

    def describe(self, tensor: str) -> str:
        if self.systematic:
            return self.systematic
        row = "query block" if tensor == "pool2d" else "token"
        column = "key block" if tensor in MAPS else "channel"
        channel = "" if self.channel is None else f", {column} {self.channel}"
        return (
            f"{self.failed:,} of {self.size:,} elements are over budget; the worst, at sequence "
            f"{self.sequence}, {row} {self.token}, head {self.head}{channel}, is {self.got:.6g}; "
            f"expected {self.expected:.6g} ± {self.budget:.2g}"
        )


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
