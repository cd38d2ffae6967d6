"""What to watch, and how. It is plain data, since it crosses to a command's processes as JSON."""

import math
import numbers
from dataclasses import dataclass, field

from sparsecheck.spec.errors import invalid, require_integer

DEFAULT_OVERHEAD = 0.05


@dataclass(frozen=True)
class Orders:
    function: str  # "module:name" or "path.py:name"
    like: str
    out: str
    every: int | None = None
    overhead: float | None = None
    conventions: dict[str, str] = field(default_factory=dict)
    knobs: tuple[str, ...] = ()  # parameters that do not change the answer
    started: str = ""  # the run of the command that this process belongs to, if any

    def __post_init__(self) -> None:
        if not isinstance(self.function, str) or not all(self.function.rpartition(":")):
            raise invalid("the function", self.function, "module:name or path.py:name")
        if self.every is not None:
            require_integer("every", self.every, 1)
        is_number = isinstance(self.overhead, numbers.Real) and not isinstance(self.overhead, bool)
        if self.overhead is not None and not (is_number and self.overhead >= 0):
            raise invalid("overhead", self.overhead, "a share of the run's time, such as 0.05")

    @property
    def source(self) -> str:
        return self.function.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]

    @property
    def cap(self) -> float:
        """Whoever gives only `every` has chosen the calls, and gets them all."""
        if self.overhead is not None:
            return self.overhead
        return DEFAULT_OVERHEAD if self.every is None else math.inf
