"""MInference's pattern of columns and diagonals."""

from typing import NamedTuple

from torch import Tensor


class VerticalSlashArguments(NamedTuple):
    """Our functions return out [batch, T, Hq, Dv] and LSE [batch, T, Hq].

    Each list holds distinct numbers below T in any order, and 0 is among the diagonals.
    """

    q: Tensor  # [batch, T, Hq, D]
    k: Tensor  # [batch, T, Hkv, D]
    v: Tensor  # [batch, T, Hkv, Dv]
    columns: Tensor  # [batch, Hq, columns]: keys
    diagonals: Tensor  # [batch, Hq, diagonals]: how far a key lies behind its query
    block_size: int
    scale: float
