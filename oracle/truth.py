"""What the oracle knows of a case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.spec.arrays import Floats, Integers, row_dots

SIGMAS = 5.0  # an element's tolerance, in units of its expected rounding error


@dataclass(frozen=True)
class Truth:
    """Exact values and each element's expected rounding error, as `Problem.shape_of` says.

    The error is 0 where the answer is exact: rows that see no key, and keys that no row sees.
    It is infinite where any finite value may be right.
    """

    values: dict[str, Floats]
    sigmas: dict[str, Floats]
    scale_slope: Floats = field(default_factory=lambda: np.zeros(0))  # of out, by log(scale)
    multiplicity: float = np.inf  # the most tokens so alike that their errors agree, if known
    most_keys: int = 0  # that one query sees
    logit_range: float = 0.0  # the widest within one row
    ranking: Ranking | None = None  # by which `indices` are judged
    on_indices: Callable[[Integers], "Truth"] | None = None  # where later stages depend on them
    on_stages: Callable[[Mapping[str, Floats]], "Truth"] | None = None  # or on every result

    def given(self, tensors: Mapping[str, Floats]) -> "Truth":
        """The truth that follows from a kernel's own earlier stages, where it has returned them."""
        with one_blas_thread(), np.errstate(under="ignore"):
            if self.on_stages:
                return self.on_stages(tensors)
            if self.on_indices is None or "indices" not in tensors:
                return self
            return self.on_indices(tensors["indices"].astype(np.int64))

    @cached_property
    def response_to_scale(self) -> float:
        """The median over out's rows of the slope's norm, relative to the row's own."""
        if not self.scale_slope.size:
            return 0.0
        out, slope = (row_dots(rows, rows) for rows in (self.values["out"], self.scale_slope))
        return float(np.median(np.sqrt(slope[out > 0] / out[out > 0]))) if out.any() else 0.0
