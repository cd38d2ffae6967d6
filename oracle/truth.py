"""What the oracle knows of a case."""

from dataclasses import dataclass

from sparsecheck.spec.arrays import Floats


@dataclass(frozen=True)
class Truth:
    """Exact values and each element's expected rounding error, shaped as `Case.shape_of` says.

    The error is 0 where the answer is exact: rows that see no key, and keys that no row sees.
    """

    values: dict[str, Floats]
    sigmas: dict[str, Floats]
    scale_slope: Floats  # of out, by the logarithm of the scale
    independent: bool  # no tokens are so alike that their rounding errors agree
    most_keys: int  # that one query sees
    logit_range: float  # the widest within one row
