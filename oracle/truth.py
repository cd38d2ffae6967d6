"""What the oracle knows of a case."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsecheck.spec.arrays import Floats, row_dots


@dataclass(frozen=True)
class Truth:
    """Exact values and each element's expected rounding error, as `Case.judged_shape_of` says.

    The error is 0 where the answer is exact: rows that see no key, and keys that no row sees.
    """

    values: dict[str, Floats]
    sigmas: dict[str, Floats]
    scale_slope: Floats  # of out, by the logarithm of the scale
    independent: bool  # no tokens are so alike that their rounding errors agree
    most_keys: int  # that one query sees
    logit_range: float  # the widest within one row

    @cached_property
    def response_to_scale(self) -> float:
        """The median over out's rows of the slope's norm, relative to the row's own."""
        out, slope = (row_dots(rows, rows) for rows in (self.values["out"], self.scale_slope))
        return float(np.median(np.sqrt(slope[out > 0] / out[out > 0]))) if out.any() else 0.0
